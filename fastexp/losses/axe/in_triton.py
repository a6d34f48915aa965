"""The optimized AXE on a GPU. It reads the logits twice and writes the gradient once.

That takes as long as launching a few dozen of torch's small operations, so even the input checks are a kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2

from fastexp.losses.axe import kernels_triton as kernels
from fastexp.losses.axe.optimized import clear_observed
from fastexp.losses.precision import working_dtype
from fastexp.losses.sequences import OUT_OF_RANGE, Sentences, check_values

VOCABULARY_BLOCK = 4096
TARGET_BLOCK = 128


def axe(
    logits: Tensor,
    sentences: Sentences,
    observed: Tensor | None,
    blank: int,
    delta: float,
    label_smoothing: float,
    validate: bool,
) -> Tensor:
    """(B,) losses. The sentences' values have not been checked yet."""
    targets, input_lengths, target_lengths = (labels.contiguous() for labels in sentences)
    (n_sentences, n_positions, vocab_size), width = logits.shape, targets.shape[1] + 1
    ids, is_valid = targets.new_empty((n_sentences, width)), targets.new_empty(1)
    with torch.cuda.device_of(logits):
        kernels.list_ids[(1,)](
            *(targets, input_lengths, target_lengths, ids, is_valid, blank),
            *(n_sentences, n_positions, width, vocab_size),
            BLOCK=VOCABULARY_BLOCK // 4,
        )
        if not validate:
            torch._assert_async(is_valid, OUT_OF_RANGE)
        elif not is_valid:
            check_values(logits, sentences, blank=blank, validate=True)
        losses: Tensor = _AXE.apply(
            logits, ids, input_lengths, target_lengths, observed, float(delta), float(label_smoothing)
        )
    return losses


class _AXE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        ids: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        observed: Tensor | None,
        delta: float,
        label_smoothing: float,
    ) -> Tensor:
        (n_sentences, n_positions, vocab_size), width = logits.shape, ids.shape[1]
        # Views of one tensor would be aligned by chance, and Triton compiles anew for each alignment.
        costs = logits.new_empty((n_sentences, n_positions, width), dtype=working_dtype(logits))
        peaks, totals = (costs.new_empty((n_sentences, n_positions)) for _ in range(2))
        uniform_costs = torch.zeros_like(peaks) if label_smoothing else peaks  # Only smoothing writes them.
        kernels.score_positions[(n_sentences * n_positions,)](
            *(logits, *logits.stride(), ids, input_lengths, costs, peaks, totals, uniform_costs),
            *(n_positions, width, vocab_size),
            SMOOTH=label_smoothing > 0,
            **_blocks(vocab_size),
        )

        clear_observed(costs, observed)
        losses: Tensor = costs.new_empty(n_sentences)
        weights = torch.zeros_like(costs)
        moves = costs.new_empty((n_sentences, n_positions + 1, width), dtype=torch.int8)
        edges = costs.new_empty((n_sentences, cdiv(width, TARGET_BLOCK), n_positions + 1))
        kernels.find_paths[(n_sentences,)](
            *(costs, input_lengths, target_lengths, moves, edges, losses, weights, delta, n_positions, width),
            BLOCK=TARGET_BLOCK,
            enable_fp_fusion=False,  # A fused multiply-add would break exact ties otherwise than the reference does.
        )
        clear_observed(weights, observed)

        if label_smoothing:
            losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs.sum(1)
            weights *= 1 - label_smoothing
        ctx.save_for_backward(logits, ids, input_lengths, weights, peaks, totals)
        ctx.label_smoothing = label_smoothing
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
        return gradient, None, None, None, None, None, None


def _blocks(vocab_size: int) -> dict[str, int]:
    """They do not follow the sentences' lengths, or each new length would wait for the compiler."""
    return {"BLOCK": min(next_power_of_2(vocab_size), VOCABULARY_BLOCK), "ID_BLOCK": TARGET_BLOCK}
