"""Aligned cross entropy (Ghazvininejad et al., 2020, arXiv:2004.01655).

With c(i, j) = -log p_j(y_i) the cost of target i at position j, and e(j) = -log p_j(blank), the loss is A(n, m):

    A(0, 0) = 0
    A(i, j) = min(A(i-1, j-1) + c(i, j),                  align
                  A(i, j-1)   + e(j),                     skip the prediction: position j predicts the blank
                  A(i-1, j)   + delta * c(i, max(j, 1)))  skip the target: it is charged to position j as well

Ties go to the first of these moves.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.kernels.backends import Backend, check_backend, choose_backend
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
    Solver,
    as_sentences,
    check_options,
    check_values,
    log_softmax,
    project,
    reduce,
    takes_options_of,
)
from fastexp.protocols import Side
from fastexp.support.errors import check_range

# Reference AXE: one gather, and then the paper's recurrence under autograd, an anti-diagonal at a time.


def reference_axe(logits: Tensor, sentences: Sentences, blank: int, delta: float, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    targets, input_lengths, target_lengths, observed = sentences
    (n_sentences, n_positions, _), n_targets = logits.shape, targets.shape[1]
    log_probs, real = log_softmax(logits, input_lengths)
    ids = F.pad(targets, (1, 0), value=blank)
    costs = -log_probs.gather(-1, ids[:, None].expand(-1, n_positions, -1))  # (B, M, 1 + N): e(j), then each c(i, j)
    i = torch.arange(n_targets + 1, device=logits.device)
    if observed is not None:
        is_own_position = torch.arange(1, n_positions + 1, device=logits.device)[:, None] == i
        costs = costs.masked_fill(F.pad(observed, (1, 0))[:, None] & is_own_position, 0)

    # Anti-diagonal d holds A(i, d - i) for each i, and infinity outside the table.
    j = torch.arange(1, n_positions + n_targets + 1, device=logits.device)[:, None] - i
    position = (j - 1).clamp(0, n_positions - 1)
    nowhere = costs.new_full((n_sentences, n_targets + 1), torch.inf)
    diagonals = [nowhere, nowhere.masked_fill(i == 0, 0)]
    for token_cost, blank_cost in zip(costs[:, position, i].unbind(1), costs[:, position, 0].unbind(1), strict=True):
        corner, above = (F.pad(diagonal[:, :-1], (1, 0), value=torch.inf) for diagonal in diagonals[-2:])
        moves = torch.stack([corner + token_cost, diagonals[-1] + blank_cost, above + delta * token_cost])
        diagonals.append(moves.min(0).values)  # A tie goes to the first move. amin() would split the gradient.
    sentence = torch.arange(n_sentences, device=logits.device)
    losses = torch.stack(diagonals[1:])[input_lengths + target_lengths, sentence, target_lengths]

    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses


# AXE's dynamic program and its backtrace for any device: M + N vector steps each, with no host synchronisation.


def best_path(costs: Tensor, sentences: Sentences, delta: float) -> tuple[Tensor, Tensor]:
    """Return each sentence's least cost, and the weight of each entry of `costs` on that path."""
    _, input_lengths, target_lengths, _ = sentences
    totals, skips_prediction, skips_target = _fill(costs, delta)
    n_sentences, n_positions, width = costs.shape
    sentence = torch.arange(n_sentences, device=costs.device)
    weights = costs.new_zeros(n_sentences, n_positions * width)

    i, j = target_lengths, input_lengths
    for _ in range(n_positions + width - 1):
        moving = i + j > 0
        target_skipped = skips_target[i + j, sentence, i]
        prediction_skipped = skips_prediction[i + j, sentence, i] & ~target_skipped
        entry = (j - 1).clamp(min=0) * width + i * ~prediction_skipped
        weight = moving.to(costs.dtype)
        weights.scatter_add_(1, entry[:, None], torch.where(target_skipped, delta * weight, weight)[:, None])
        i = i - (moving & ~prediction_skipped).long()
        j = j - (moving & ~target_skipped).long()
    return totals[input_lengths + target_lengths, sentence, target_lengths], weights.view_as(costs)


def _fill(costs: Tensor, delta: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return A(i, j) and a mask for each skip, all indexed [i + j, sentence, i]. If both are set, the target skip won.

    Entries with j < 0 or j > M are meaningless. The moves on the table's edges are forced, so no path visits them.
    """
    _, n_positions, width = costs.shape
    i = torch.arange(width, device=costs.device)
    j = torch.arange(n_positions + width, device=costs.device)[:, None] - i
    position = (j - 1).clamp(0, n_positions - 1)
    token_costs = costs[:, position, i].transpose(0, 1)
    blank_costs = costs[:, position, 0].transpose(0, 1)

    totals = costs.new_zeros(token_costs.shape)
    skips_prediction = torch.zeros_like(totals, dtype=torch.bool)
    skips_target = torch.zeros_like(skips_prediction)
    for d in range(1, len(totals)):
        align = totals[d - 2].roll(1, -1) + token_costs[d]
        skip_prediction = totals[d - 1] + blank_costs[d]
        skip_target = totals[d - 1].roll(1, -1) + delta * token_costs[d]
        skips_prediction[d] = (skip_prediction < align) | (i == 0)
        best = torch.where(skips_prediction[d], skip_prediction, align)
        skips_target[d] = ((skip_target < best) & (i > 0)) | (i == d)
        totals[d] = torch.where(skips_target[d], skip_target, best)
    return totals, skips_prediction, skips_target


def axe_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = 0,
    delta: float = 1.0,
    label_smoothing: float = 0.0,
    observed: Tensor | None = None,
    projection: Projection | None = None,
    reduction: Reduction = "mean",
    impl: Side = "optimized",
    backend: Backend = "auto",
    validate: bool = True,
) -> Tensor:
    """Compute aligned cross entropy (AXE): cross entropy along the cheapest monotonic alignment.

    Args:
        logits: (B, M, V) unnormalised float scores for B sentences, M output positions and V tokens.
        targets: (B, N) integer token ids. Padding may hold anything, -100 included.
        input_lengths: (B,) integers: the number of output positions in each sentence, from 1 to M.
        target_lengths: (B,) integers: the number of targets in each sentence, from 0 to N.
        blank: The token id that a position without a target must predict. No target may have this id.
        delta: The skip-target penalty, above 0. It multiplies the cost of a target that shares another's position.
        label_smoothing: The fraction of the loss, in [0, 1), that is cross entropy against a uniform distribution.
        observed: (B, N) booleans: the targets that were shown to the model. Shown target i is free at position i.
        projection: The output layer's (V, D) weight, or (weight, bias). `logits` are then the (B, M, D) hidden states,
            and the optimized implementation computes the logits of only a few sentences at a time.
        reduction: "mean" over all target tokens, "sentence_mean" over sentences, "sum" or "none".
        impl: "optimized", which has no second derivative, or "reference", which is plain torch under autograd.
        backend: For "optimized": "numba", "torch", "triton", or "auto", which is numba on the CPU, Triton on an
            NVIDIA GPU where its kernels pass a self-test, and otherwise torch.
        validate: If true, a bad id or length raises an error that names it, which costs one GPU synchronisation.
            If false, it fails an assertion on the device.

    Returns:
        The loss in nats: a scalar, or (B,) with `reduction="none"`. It is float32 for half-precision logits.
    """
    check_options(delta=delta, label_smoothing=label_smoothing, reduction=reduction)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths, observed)
    check_backend(impl, backend)
    if impl == "optimized":
        options = backend, int(blank), float(delta), float(label_smoothing), bool(validate)
        return OPERATORS.loss(logits, sentences, projection, reduction, *options)
    logits = project(logits, sentences, projection)
    sentences = check_values(logits.shape, sentences, blank=blank, validate=validate)
    return reduce(reference_axe(logits, sentences, blank, delta, label_smoothing), sentences.target_lengths, reduction)


def axe_alignment(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = 0,
    delta: float = 1.0,
    backend: Backend = "auto",
    validate: bool = True,
) -> Alignment:
    """Find the alignment that `axe_loss` scores. The arguments are those of `axe_loss`.

    Returns:
        A named tuple of int64 tensors. `tokens`, (B, M), holds the target or blank that each position should predict,
        and `positions`, (B, N), the position of each target. Of several, each holds the first. Padding is -100.
    """
    check_range("delta", delta, above=0)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    return OPERATORS.alignment(logits, sentences, backend, int(blank), float(delta), 0.0, bool(validate))


class AXELoss(LossModule):
    """Aligned cross entropy as a module. Other arguments are the options of `axe_loss`.

    Args:
        fused: Whether the translation task passes hidden states and `projection` in place of logits. "auto" does so
            on the CPU. It has no effect when you call the module yourself.
    """

    head = "tokens_and_blanks"
    impl: Side
    backend: Backend

    @takes_options_of(axe_loss)
    def __init__(self, *, fused: Fused = False, **options: Any) -> None:
        super().__init__(axe_loss, options)
        check_backend(self.impl, self.backend)
        self.fused = fused
        self._device: torch.device | None = None

    @property
    def backend_used(self) -> str | None:
        """The backend of the last call."""
        return None if self._device is None else _choose(self.impl, self.backend, self._device)

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        observed: Tensor | None = None,
        projection: Projection | None = None,
    ) -> Tensor:
        """Compute the loss of a batch. The arguments and the result are those of `axe_loss`."""
        self._device = logits.device
        batch = logits, targets, input_lengths, target_lengths
        return axe_loss(*batch, observed=observed, projection=projection, **self._options_for(axe_loss))

    def align(self, logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Alignment:
        """Find the best alignment of a batch. The arguments and the result are those of `axe_alignment`."""
        return axe_alignment(logits, targets, input_lengths, target_lengths, **self._options_for(axe_alignment))


def _choose(impl: Side, backend: Any, device: torch.device) -> str:
    return choose_backend(impl, backend, device, kernels="fastexp.losses.axe_triton")


def _backend_for(
    device: torch.device, backend: str, blank: int, delta: float, label_smoothing: float, validate: bool
) -> SequenceBackend:
    # numba and Triton are imported on demand, to save time and memory.
    common: dict[str, Any] = {"blank": blank, "label_smoothing": label_smoothing, "validate": validate}
    backend = _choose("optimized", backend, device)
    if backend == "triton":
        from fastexp.losses.axe_triton import InTriton

        return InTriton(delta=delta, **common)
    solver: Solver = partial(best_path, delta=delta)
    if backend == "numba":
        from fastexp.losses import axe_numba

        solver = partial(axe_numba.best_path, delta=delta)
    return Gathered(solver=solver, backend=backend, **common)


OPERATORS = Operators("axe", _backend_for, waits_for_host=False)
