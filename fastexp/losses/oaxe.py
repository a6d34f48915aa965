"""Order-agnostic cross entropy (Du, Tu and Jiang, 2021, arXiv:2106.05093).

The loss is the cross entropy under the cheapest one-to-one matching of targets to positions, in any order.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.kernels.backends import choose_backend
from fastexp.losses.sequences import (
    Alignment,
    Fused,
    Gathered,
    Lengths,
    LossModule,
    Operators,
    Projection,
    Reduction,
    Sentences,
    SequenceBackend,
    as_sentences,
    check_options,
    check_values,
    log_softmax,
    project,
    reduce,
    takes_options_of,
)
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError

# Reference OaXE, as in the paper: match each sentence, then take the cross entropy of the reordered targets.

IMPOSSIBLE = -1e9


def reference_oaxe(logits: Tensor, sentences: Sentences, truncation: float, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    from scipy.optimize import linear_sum_assignment

    log_probs, real = log_softmax(logits, sentences.input_lengths)

    reordered = torch.zeros_like(real, dtype=torch.long)
    for b, n in enumerate(sentences.target_lengths.tolist()):
        targets = sentences.targets[b, :n]
        table = log_probs.detach()[b, :n, targets].nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE)
        reordered[b, :n] = targets[linear_sum_assignment(table.cpu().numpy(), maximize=True)[1]]

    matched = log_probs.gather(-1, reordered[..., None])[..., 0]
    losses = -matched.where(real & ~(matched.exp() < truncation), 0).sum(1)
    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses


# OaXE's matching, solved by SciPy. The costs of a whole batch are copied to the host at once.

LARGEST_COST = 1e9
"""Replaces NaN and infinity, which SciPy refuses, in the matching only. They still reach the loss."""


def best_matching(costs: Tensor, sentences: Sentences, max_cost: float = math.inf) -> tuple[Tensor, Tensor]:
    """Solve for the best matching. It ignores the blank's column, and drops matches that cost more than `max_cost`."""
    from scipy.optimize import linear_sum_assignment  # The import takes a third of a second.

    tables = costs.nan_to_num(LARGEST_COST, LARGEST_COST).cpu().numpy()
    is_match = np.zeros(costs.shape, bool)
    for table, matches, n in zip(tables[..., 1:], is_match[..., 1:], sentences.target_lengths.tolist(), strict=True):
        matches[linear_sum_assignment(table[:n, :n])] = True
    is_paid = torch.from_numpy(is_match).to(costs.device) & ~(costs > max_cost)
    return costs.where(is_paid, 0).sum((1, 2)), is_paid.to(costs.dtype)


PAPERS_TRUNCATION = 0.15


def oaxe_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    truncation: float = 0.0,
    label_smoothing: float = 0.0,
    projection: Projection | None = None,
    reduction: Reduction = "mean",
    impl: Side = "optimized",
    validate: bool = True,
) -> Tensor:
    """Compute order-agnostic cross entropy (OaXE): cross entropy under the cheapest matching of targets to positions.

    Other arguments and the result are those of `axe_loss`, but `input_lengths` must equal `target_lengths`. SciPy finds
    the matching on the host, so each call synchronises with the GPU.

    Args:
        truncation: A probability in [0, 1). A matched target below it costs nothing. Use it only on a trained model.
    """
    check_options(truncation=truncation, label_smoothing=label_smoothing, reduction=reduction, impl=impl)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    if impl == "optimized":
        options = float(truncation), float(label_smoothing), bool(validate)
        return OPERATORS.loss(logits, sentences, projection, reduction, *options)
    logits = project(logits, sentences, projection)
    sentences = check_values(logits.shape, sentences, blank=None, validate=validate)
    return reduce(reference_oaxe(logits, sentences, truncation, label_smoothing), sentences.target_lengths, reduction)


def oaxe_alignment(
    logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, *, validate: bool = True
) -> Alignment:
    """Find the matching that `oaxe_loss` scores. See `axe_loss` for the arguments, `axe_alignment` for the result."""
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    return OPERATORS.alignment(logits, sentences, 0.0, 0.0, bool(validate))


class OaXELoss(LossModule):
    """`oaxe_loss` as a module. Other arguments are described at `axe_loss`, and `fused` at `AXELoss`.

    Args:
        truncation: As in `oaxe_loss`. None means the paper's 0.15 for a `pretrained` model, and otherwise 0.
        pretrained: Whether the model is already trained, which truncation needs. A run passes true with `init_from`.
    """

    head = "tokens"
    impl: Side

    @takes_options_of(oaxe_loss)
    def __init__(
        self, *, truncation: float | None = 0.0, pretrained: bool = True, fused: Fused = False, **options: Any
    ) -> None:
        if truncation is None:
            truncation = PAPERS_TRUNCATION if pretrained else 0.0
        super().__init__(oaxe_loss, {**options, "truncation": truncation})
        if truncation and not pretrained:
            raise ArgumentError(
                "truncation would drop every target of an untrained model, which then learns nothing. "
                "Start from a trained model with init_from=RUN."
            )
        self.fused = fused
        self.backend_used: str | None = None

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        projection: Projection | None = None,
    ) -> Tensor:
        """Compute the loss of a batch. The arguments and the result are those of `oaxe_loss`."""
        self.backend_used = choose_backend(self.impl, "auto", logits.device)
        batch = logits, targets, input_lengths, target_lengths
        return oaxe_loss(*batch, projection=projection, **self._options_for(oaxe_loss))

    def align(self, logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Alignment:
        """Find the best matching of a batch. The arguments and the result are those of `oaxe_alignment`."""
        return oaxe_alignment(logits, targets, input_lengths, target_lengths, **self._options_for(oaxe_alignment))


def _backend_for(device: torch.device, truncation: float, label_smoothing: float, validate: bool) -> SequenceBackend:
    solver = partial(best_matching, max_cost=-math.log(truncation) if truncation else math.inf)
    backend = choose_backend("optimized", "auto", device)
    return Gathered(solver=solver, backend=backend, blank=None, label_smoothing=label_smoothing, validate=validate)


OPERATORS = Operators("oaxe", _backend_for, waits_for_host=True)
