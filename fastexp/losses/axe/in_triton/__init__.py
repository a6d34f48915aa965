"""The optimized AXE on a GPU. It reads the logits twice and writes the gradient once.

The whole loss takes only as long as launching a few dozen small torch operations, so the input checks are a kernel too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2

from fastexp.losses.axe.in_triton import kernels
from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.gathered import Alignment, clear_observed
from fastexp.losses.sentences.labels import OUT_OF_RANGE, Sentences, check_values

VOCABULARY_BLOCK = 4096
TARGET_BLOCK = 128


@dataclass(frozen=True)
class InTriton:
    """The Triton backend. It checks the ids and lengths itself, so callers skip `check_values`."""

    blank: int
    delta: float
    label_smoothing: float
    validate: bool

    def __call__(self, logits: Tensor, sentences: Sentences, overwrite: bool) -> Tensor:
        """Return the (B,) losses."""
        with torch.cuda.device_of(logits):
            losses: Tensor = _AXE.apply(logits, sentences, self)
        return losses

    @torch.no_grad()
    def align(self, logits: Tensor, sentences: Sentences) -> Alignment:
        with torch.cuda.device_of(logits):
            _, ids, _, weights, _, _ = self.solve(logits, sentences)
        return Alignment.from_weights(weights, ids)

    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, ...]:
        """Return the losses, followed by the tensors that the gradient kernel needs."""
        (n_sentences, n_positions, vocab_size), width = logits.shape, sentences.targets.shape[1] + 1
        targets, input_lengths = sentences.targets.contiguous(), sentences.input_lengths.contiguous()
        target_lengths, smoothing = sentences.target_lengths.contiguous(), self.label_smoothing
        ids, is_valid = targets.new_empty((n_sentences, width)), targets.new_empty(1)
        kernels.list_ids[(1,)](
            *(targets, input_lengths, target_lengths, ids, is_valid, self.blank),
            *(n_sentences, n_positions, width, vocab_size),
            BLOCK=VOCABULARY_BLOCK // 4,
        )
        if not self.validate:
            torch._assert_async(is_valid, OUT_OF_RANGE)
        elif not is_valid:
            check_values(logits.shape, sentences, blank=self.blank, validate=True)

        # Separate allocations: views of one tensor would vary in memory alignment, and Triton recompiles for each.
        costs = logits.new_empty((n_sentences, n_positions, width), dtype=working_dtype(logits))
        peaks, totals = (costs.new_empty((n_sentences, n_positions)) for _ in range(2))
        uniform_costs = torch.zeros_like(peaks) if smoothing else peaks  # Only smoothing writes them.
        kernels.score_positions[(n_sentences * n_positions,)](
            *(logits, *logits.stride(), ids, input_lengths, costs, peaks, totals, uniform_costs),
            *(n_positions, width, vocab_size),
            SMOOTH=smoothing > 0,
            **_blocks(vocab_size),
        )
        clear_observed(costs, sentences.observed)

        losses, weights = costs.new_empty(n_sentences), torch.zeros_like(costs)
        moves = costs.new_empty((n_sentences, n_positions + 1, width), dtype=torch.int8)
        edges = costs.new_empty((n_sentences, cdiv(width, TARGET_BLOCK), n_positions + 1))
        kernels.find_paths[(n_sentences,)](
            *(costs, input_lengths, target_lengths, moves, edges, losses, weights, self.delta, n_positions, width),
            BLOCK=TARGET_BLOCK,
            enable_fp_fusion=False,  # A fused multiply-add would break exact ties differently from the reference.
        )
        clear_observed(weights, sentences.observed)
        if smoothing:
            losses = (1 - smoothing) * losses + smoothing * uniform_costs.sum(1)
            weights *= 1 - smoothing
        return losses, ids, input_lengths, weights, peaks, totals


class _AXE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, sentences: Sentences, form: InTriton) -> Tensor:
        losses, *saved = form.solve(logits, sentences)
        ctx.save_for_backward(logits, *saved)
        ctx.label_smoothing = form.label_smoothing
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids, *saved = ctx.saved_tensors
        n_sentences, n_positions, vocab_size = logits.shape
        gradient = logits.new_empty(logits.shape)
        kernels.write_gradient[(n_sentences * n_positions,)](
            *(logits, *logits.stride(), ids, *saved, upstream.contiguous(), gradient, ctx.label_smoothing),
            *(n_positions, ids.shape[1], vocab_size),
            **_blocks(vocab_size),
        )
        return gradient, None, None


def _blocks(vocab_size: int) -> dict[str, int]:
    """Return block sizes that ignore sentence lengths, so that a new length does not trigger a recompilation."""
    return {"BLOCK": min(next_power_of_2(vocab_size), VOCABULARY_BLOCK), "ID_BLOCK": TARGET_BLOCK}
