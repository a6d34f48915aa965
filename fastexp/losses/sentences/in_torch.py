"""The two passes over the logits for any device and dtype, a block at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.form import PEAK, SHARE, TOTAL, WEIGHTS

# On the CPU, each thread's part of a block stays in cache between operations. On a GPU, blocks only limit memory.
CPU_BLOCK_ELEMENTS = 1 << 19
DEVICE_BLOCK_ELEMENTS = 1 << 25

Block = tuple[slice, slice]


def score(
    logits: Tensor, ids: Tensor, real: Tensor, peaks: Tensor, totals: Tensor, *, smooths: bool
) -> tuple[Tensor, Tensor]:
    """Fill `peaks` and `totals`. Return the costs of the (B, N + 1) `ids` and, if it `smooths`, each mean cost."""
    means = torch.zeros_like(peaks)
    for block, scratch in _blocks(logits):
        peaks[block] = logits[block].amax(-1)
        shifted = torch.sub(logits[block], peaks[block][..., None], out=scratch)
        if smooths:
            means[block] = shifted.mean(-1)
        totals[block] = _exp_(shifted).sum(-1)
    picked, logs = logits.gather(-1, ids[:, None].expand(-1, logits.shape[1], -1)), totals.log()
    return logs[..., None] - (picked - peaks[..., None]), logs - means


def write_gradient(logits: Tensor, ids: Tensor, state: Tensor, upstream: Tensor, smoothing: float, out: Tensor) -> None:
    peaks, totals, shares = (state[..., column, None] for column in (PEAK, TOTAL, SHARE))
    factors, weights = upstream[:, None, None] * shares, (1 - smoothing) * state[..., WEIGHTS:]
    scales, picked = factors * (weights.sum(-1, keepdim=True) + smoothing) / totals, -factors * weights
    ids, is_padding = ids[:, None].expand_as(weights), shares == 0
    for block, scratch in _blocks(logits):
        slopes = out[block] if out.dtype == scratch.dtype else scratch  # Half precision is rounded only once.
        _exp_(torch.sub(logits[block], peaks[block], out=slopes)).mul_(scales[block])
        if smoothing:
            slopes -= factors[block] * (smoothing / logits.shape[-1])
        slopes.scatter_add_(-1, ids[block], picked[block])
        slopes.masked_fill_(is_padding[block], 0)  # Padding may hold NaN, so a zero factor is not enough.
        if slopes is scratch:
            out[block] = slopes


def _exp_(values: Tensor) -> Tensor:
    """Exponentiate in place. On AVX2, torch's exp2 takes half the time of its exp."""
    return values.mul_(math.log2(math.e)).exp2_()


def _blocks(logits: Tensor) -> Iterator[tuple[Block, Tensor]]:
    """Yield blocks of whole sentences, or of one sentence's positions, each with a scratch tensor of its shape."""
    n_sentences, n_positions, vocab_size = logits.shape
    threads = torch.get_num_threads()
    elements = CPU_BLOCK_ELEMENTS * threads if logits.is_cpu else DEVICE_BLOCK_ELEMENTS
    rows = max(elements // vocab_size, threads)
    positions = max(min(rows, n_positions), 1)
    sentences = max(min(rows // positions, n_sentences), 1)
    scratch = logits.new_empty(sentences, positions, vocab_size, dtype=working_dtype(logits))
    for b in range(0, n_sentences, sentences):
        for j in range(0, n_positions, positions):
            yield (slice(b, b + sentences), slice(j, j + positions)), scratch[: n_sentences - b, : n_positions - j]
