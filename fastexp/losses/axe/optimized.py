"""AXE with one gather, a table outside autograd, and the gradient in closed form.

Only the blank's and the targets' log-probabilities matter, so the table is filled from (B, M, N + 1) costs. The best
path gives each of them a weight W, and the gradient at a position is sum(W) * softmax - W. The exponentials of the
forward pass become that gradient in place, so only one tensor of the logits' size is ever made.

It agrees with the reference to rounding. Where two paths are equally good within that, it may take the other one.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.losses.axe import path_torch
from fastexp.losses.precision import working_dtype
from fastexp.losses.sequences import Sentences, within
from fastexp.support.buffers import empty

# On the CPU a thread's share of a block stays in its cache between operations. Elsewhere a block only bounds scratch.
CPU_BLOCK_ELEMENTS = 1 << 19
DEVICE_BLOCK_ELEMENTS = 1 << 25

Block = tuple[slice, slice]


def axe(
    logits: Tensor,
    sentences: Sentences,
    observed: Tensor | None,
    blank: int,
    delta: float,
    label_smoothing: float,
    backend: Literal["numba", "torch"],
) -> Tensor:
    """(B,) losses."""
    logits = logits if torch.is_grad_enabled() else logits.detach()  # `needs_input_grad` ignores `no_grad`.
    losses: Tensor = _AXE.apply(logits, sentences, observed, blank, float(delta), label_smoothing, backend)
    return losses


class _AXE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        sentences: Sentences,
        observed: Tensor | None,
        blank: int,
        delta: float,
        label_smoothing: float,
        backend: str,
    ) -> Tensor:
        n_positions, dtype = logits.shape[1], working_dtype(logits)
        real = within(sentences.input_lengths, n_positions)
        ids = F.pad(sentences.targets, (1, 0), value=blank)[:, None].expand(-1, n_positions, -1)

        # In half precision the exponentials are made again later, so that the gradient is rounded only once.
        ctx.exponentials = empty(logits.shape, logits) if ctx.needs_input_grad[0] and logits.dtype == dtype else None
        peaks, totals, means = logits.new_zeros((3, *real.shape, 1), dtype=dtype)
        for block, scratch in _blocks(logits):
            peaks[block] = logits[block].amax(-1, keepdim=True)
            work = scratch if ctx.exponentials is None else ctx.exponentials[block]
            shifted = torch.sub(logits[block], peaks[block], out=work)
            if label_smoothing:
                torch.mean(shifted, -1, keepdim=True, out=means[block])
            torch.sum(_exp_(shifted), -1, keepdim=True, out=totals[block])
        costs = totals.log() - (logits.gather(-1, ids) - peaks)

        clear_observed(costs, observed)
        if backend == "numba":
            from fastexp.losses.axe import path_numba  # Importing numba costs time and memory that a GPU run can save.

            losses, weights = path_numba.best_path(costs, sentences.input_lengths, sentences.target_lengths, delta)
        else:
            losses, weights = path_torch.best_path(costs, sentences.input_lengths, sentences.target_lengths, delta)
        clear_observed(weights, observed)

        if label_smoothing:
            uniform_costs = (totals.log() - means)[..., 0].where(real, 0).sum(1)
            losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
            weights *= 1 - label_smoothing
        ctx.save_for_backward(logits, ids, weights, peaks, totals, real)
        ctx.label_smoothing, ctx.backend = label_smoothing, backend
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids, weights, peaks, totals, real = ctx.saved_tensors
        upstream = upstream[:, None, None]
        scale = upstream * (weights.sum(-1, keepdim=True) + ctx.label_smoothing) / totals
        uniform_share = (upstream * (ctx.label_smoothing / logits.shape[-1])).expand_as(scale)
        picked = -upstream * weights

        def to_gradient(exponentials: Tensor, block: Block) -> Tensor:
            exponentials *= scale[block]
            if ctx.label_smoothing:
                exponentials -= uniform_share[block]
            return exponentials.scatter_add_(-1, ids[block], picked[block])

        gradient, ctx.exponentials = ctx.exponentials, None  # A second backward pass has to make them again.
        if gradient is not None:
            to_gradient(gradient, (slice(None), slice(None)))
        else:
            gradient = empty(logits.shape, logits)
            for block, scratch in _blocks(logits):
                shifted = torch.sub(logits[block], peaks[block], out=scratch)
                gradient[block] = to_gradient(_exp_(shifted), block)
        _clear_padding(gradient, real, ctx.backend)
        return gradient, None, None, None, None, None, None


def _exp_(values: Tensor) -> Tensor:
    """In place. On AVX2, torch's exp2 takes half the time of its exp."""
    return values.mul_(math.log2(math.e)).exp2_()


def _blocks(logits: Tensor) -> Iterator[tuple[Block, Tensor]]:
    """Cut logits into whole sentences, or runs of one sentence's positions. Each comes with scratch of its shape."""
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


def clear_observed(table: Tensor, observed: Tensor | None) -> None:
    """Zero the entry of target i at position i, wherever that target was shown."""
    if observed is not None:
        diagonal = table.diagonal(offset=1, dim1=1, dim2=2)
        diagonal.masked_fill_(observed[:, : diagonal.shape[1]], 0)


def _clear_padding(gradient: Tensor, real: Tensor, backend: str) -> None:
    """Padding may hold NaN or infinite logits, so a zero weight would not be enough."""
    if backend == "numba":  # Naming the rows saves a pass over the others, but reads the mask on the host.
        gradient.flatten(0, 1).index_fill_(0, (~real).flatten().nonzero()[:, 0], 0)
    else:
        gradient.masked_fill_(~real[..., None], 0)
