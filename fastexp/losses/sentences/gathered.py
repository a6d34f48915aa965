"""Optimized AXE, OaXE and CTC: one gather, an alignment solved outside autograd, and the gradient in closed form.

Only the blank's and the targets' log-probabilities matter, so each loss works on (B, M, N + 1) costs. Its solver gives
each cost a weight W, and the gradient at a position is sum(W) * softmax - W. The exponentials of the forward pass
become that gradient in place, so at most one tensor of the logits' size is allocated.

Results match the references up to rounding. If two alignments tie within rounding, either may be chosen.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.kernels.buffers import empty
from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.labels import Sentences, within

# On the CPU, each thread's part of a block stays in cache between operations. On a GPU, blocks only limit memory.
CPU_BLOCK_ELEMENTS = 1 << 19
DEVICE_BLOCK_ELEMENTS = 1 << 25
NOWHERE = -100

Block = tuple[slice, slice]
Solver = Callable[[Tensor, Sentences], tuple[Tensor, Tensor]]
"""Maps (B, M, N + 1) costs, with the blank in column 0, to the (B,) losses and the weight of each cost."""


class Alignment(NamedTuple):
    """Both fields hold -100 on padding, and throughout a sentence that has no alignment."""

    tokens: Tensor
    """(B, M): the token that each position should predict: the blank, or its first target."""
    positions: Tensor
    """(B, N): the first position that predicts each target."""

    @classmethod
    def from_weights(cls, weights: Tensor, ids: Tensor) -> "Alignment":
        is_used, entry = (weights > 0).max(2)
        is_said, position = (weights > 0).max(1)
        return cls(ids.gather(1, entry).where(is_used, NOWHERE), position.where(is_said, NOWHERE)[:, 1:])


@dataclass(frozen=True)
class Gathered:
    solve: Solver
    blank: int
    label_smoothing: float = 0.0
    may_read_values: bool = False
    """Whether the host may read the labels. That saves work on the CPU, but would synchronise with a GPU."""

    def __call__(self, logits: Tensor, sentences: Sentences, overwrite: bool) -> Tensor:
        """Return the (B,) losses. With `overwrite`, the gradient reuses the memory of the logits."""
        logits = logits if torch.is_grad_enabled() else logits.detach()  # `needs_input_grad` ignores `no_grad`.
        losses: Tensor = _Loss.apply(logits, sentences, self, overwrite)
        return losses

    @torch.no_grad()
    def align(self, logits: Tensor, sentences: Sentences) -> Alignment:
        ids = self.ids(sentences)
        costs, *_ = _score(logits, ids[:, None].expand(-1, logits.shape[1], -1), None, smooths=False)
        return Alignment.from_weights(self.solve(costs, sentences)[1], ids)

    def ids(self, sentences: Sentences) -> Tensor:
        return F.pad(sentences.targets, (1, 0), value=self.blank)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, sentences: Sentences, loss: Gathered, overwrite: bool) -> Tensor:
        real, smoothing = within(sentences.input_lengths, logits.shape[1]), loss.label_smoothing
        ids = loss.ids(sentences)[:, None].expand(-1, logits.shape[1], -1)
        ctx.exponentials = None  # Half precision recomputes them in backward, to round the gradient only once.
        if ctx.needs_input_grad[0] and logits.dtype == working_dtype(logits):
            ctx.exponentials = logits.detach() if overwrite else empty(logits.shape, logits)
        costs, peaks, totals, means = _score(logits, ids, ctx.exponentials, smooths=smoothing > 0)

        clear_observed(costs, sentences.observed)
        losses, weights = loss.solve(costs, sentences)
        clear_observed(weights, sentences.observed)
        if smoothing:
            uniform_costs = (totals.log() - means)[..., 0].where(real, 0).sum(1)
            losses = (1 - smoothing) * losses + smoothing * uniform_costs
            weights *= 1 - smoothing

        ctx.save_for_backward(logits, ids, weights, peaks, totals, real)
        ctx.loss = loss
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (logits, ids, weights, peaks, totals, real), smoothing = ctx.saved_tensors, ctx.loss.label_smoothing
        upstream = upstream[:, None, None]
        scale = upstream * (weights.sum(-1, keepdim=True) + smoothing) / totals
        uniform_share = (upstream * (smoothing / logits.shape[-1])).expand_as(scale)
        picked = -upstream * weights

        def to_gradient(exponentials: Tensor, block: Block) -> Tensor:
            exponentials *= scale[block]
            if smoothing:
                exponentials -= uniform_share[block]
            return exponentials.scatter_add_(-1, ids[block], picked[block])

        gradient, ctx.exponentials = ctx.exponentials, None  # A second backward pass recomputes them.
        if gradient is not None:
            to_gradient(gradient, (slice(None), slice(None)))
        else:
            gradient = empty(logits.shape, logits)
            for block, scratch in _blocks(logits):
                shifted = torch.sub(logits[block], peaks[block], out=scratch)
                gradient[block] = to_gradient(_exp_(shifted), block)
        # Padding may hold NaN or infinite logits, so a zero weight would not be enough.
        if ctx.loss.may_read_values:  # Indexing the padded rows avoids a pass over the whole gradient.
            gradient.flatten(0, 1).index_fill_(0, (~real).flatten().nonzero()[:, 0], 0)
        else:
            gradient.masked_fill_(~real[..., None], 0)
        return gradient, None, None, None


def clear_observed(table: Tensor, observed: Tensor | None) -> None:
    """Zero the entry of target i at position i, wherever that target was shown."""
    if observed is not None:
        diagonal = table.diagonal(offset=1, dim1=1, dim2=2)
        diagonal.masked_fill_(observed[:, : diagonal.shape[1]], 0)


def _score(logits: Tensor, ids: Tensor, exponentials: Tensor | None, *, smooths: bool) -> tuple[Tensor, ...]:
    """Return the costs of `ids`, and per position: max(logits), sum(exp(logits - max)) and mean(logits - max)."""
    picked = logits.gather(-1, ids)
    peaks, totals, means = logits.new_zeros((3, *logits.shape[:2], 1), dtype=working_dtype(logits))
    for block, scratch in _blocks(logits):
        peaks[block] = logits[block].amax(-1, keepdim=True)
        shifted = torch.sub(logits[block], peaks[block], out=scratch if exponentials is None else exponentials[block])
        if smooths:
            torch.mean(shifted, -1, keepdim=True, out=means[block])
        torch.sum(_exp_(shifted), -1, keepdim=True, out=totals[block])
    return totals.log() - (picked - peaks), peaks, totals, means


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
