"""Connectionist temporal classification (Graves et al., 2006), as Libovický and Helcl (2018) use it for translation.

The loss is -log of the probability of all outputs that give the targets once repeats are merged and blanks deleted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.losses.sequences import (
    Alignment,
    Fused,
    Gathered,
    Lengths,
    LossModule,
    Operators,
    Projection,
    Reduction,
    Requirement,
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
    within,
)
from fastexp.protocols import Side
from fastexp.support.trees import map_leaves

# Reference CTC: `torch.nn.functional.ctc_loss`.


def reference_ctc(logits: Tensor, sentences: Sentences, blank: int, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    targets, input_lengths, target_lengths, _ = sentences
    log_probs, real = log_softmax(logits, sentences.input_lengths)
    if not len(logits):  # torch refuses an empty batch.
        return log_probs.sum((1, 2))
    losses = F.ctc_loss(log_probs.transpose(0, 1), targets, input_lengths, target_lengths, blank, reduction="none")
    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses


# CTC's alignments for any device. The states are the targets, with a blank before, between and after them.

IMPOSSIBLE = 1e30
"""Stands for an infinite cost, since the difference of two of those would be NaN."""


def weigh_paths(costs: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
    """Return the losses and each cost's weight, the posterior probability of using it.

    torch's own CTC runs on the gathered columns, once for each sentence and once for its reverse. Unlike its backward
    pass, that is deterministic on CUDA. The table is small, so it can afford the float64 that long sentences need.
    """
    (n_sentences, n_positions, width), (targets, input_lengths, target_lengths, _) = costs.shape, sentences
    if not n_sentences:
        return costs.new_empty(0), torch.empty_like(costs)
    if costs.is_mps:  # It has no float64.
        losses, weights = weigh_paths(costs.cpu(), map_leaves(Tensor, Tensor.cpu, sentences))
        return losses.to(costs.device), weights.to(costs.device)
    log_probs = -costs.double().clamp(max=IMPOSSIBLE)
    # Equal neighbours must have one column, or torch would not put a blank between them.
    column = torch.arange(1, width, device=costs.device)
    columns = column.where(targets != F.pad(targets, (1, 0), value=-1)[:, :-1], 0).cummax(1).values
    n_states = 2 * target_lengths + 1
    losses, both = torch.ops.aten._ctc_loss(
        torch.cat([log_probs, _reversed(log_probs, 1, input_lengths)]).transpose(0, 1),
        F.pad(torch.cat([columns, _reversed(columns, 1, target_lengths)]), (0, 1), value=0),
        *torch.stack([input_lengths, target_lengths]).repeat(1, 2).tolist(),
    )
    alphas, betas = F.pad(both, (0, 2 * width - 1 - both.shape[2])).chunk(2)
    betas, losses = _reversed(_reversed(betas, 1, input_lengths), 2, n_states), losses[:n_sentences]

    log_posteriors = alphas + betas - log_probs[..., _columns_of_states(costs)] + losses[:, None, None]
    is_possible = ~(losses >= IMPOSSIBLE)
    is_used = within(input_lengths * is_possible, n_positions)[..., None] & within(n_states, 2 * width - 1)[:, None]
    weights = _by_column(log_posteriors.exp().where(is_used, 0))
    return losses.where(is_possible, torch.inf).to(costs.dtype), weights.to(costs.dtype)


def best_path(costs: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
    """Solve for the Viterbi path, in a vector step per position, with no host synchronisation."""
    (n_sentences, n_positions, width), (targets, input_lengths, target_lengths, _) = costs.shape, sentences
    real = within(input_lengths, n_positions)[..., None]
    # An extra, free step into the final blank merges the two end states.
    state_costs = F.pad(costs[..., _columns_of_states(costs)].where(real, 0), (0, 0, 0, 1))
    is_open = torch.ones((n_sentences, 2 * width - 1, 3), dtype=torch.bool, device=costs.device)
    is_open[..., 2] = False
    is_open[:, 3::2, 2] = targets[:, 1:] != targets[:, :-1]

    least = F.pad(costs.new_zeros(n_sentences, 1), (0, 2 * width - 2), value=torch.inf)
    arrivals = []
    for cost in state_costs.unbind(1):
        ways = F.pad(least, (2, 0), value=torch.inf).unfold(1, 3, 1).flip(2)  # staying, stepping and skipping
        arrivals.append(ways.where(is_open, torch.inf).min(2))
        least = arrivals[-1].values + cost
    sentence, state = torch.arange(n_sentences, device=costs.device), 2 * target_lengths
    losses = torch.stack([arrival.values for arrival in arrivals])[input_lengths, sentence, state]

    path = []
    for j in range(n_positions, 0, -1):
        state = state - arrivals[j].indices[sentence, state] * (j <= input_lengths)
        path.append(state)
    is_visited = torch.stack(path[::-1], 1)[..., None] == torch.arange(2 * width - 1, device=costs.device)
    return losses, _by_column((is_visited & real & (losses < torch.inf)[:, None, None]).to(costs.dtype))


def _columns_of_states(costs: Tensor) -> Tensor:
    state = torch.arange(2 * costs.shape[2] - 1, device=costs.device)
    return (state + 1) // 2 * (state % 2)


def _by_column(by_state: Tensor) -> Tensor:
    return torch.cat([by_state[..., ::2].sum(2, keepdim=True), by_state[..., 1::2]], 2)


def _reversed(values: Tensor, dim: int, lengths: Tensor) -> Tensor:
    """Reverse each sentence's first `lengths` entries along `dim`. The others hold anything."""
    places = (lengths[:, None] - 1 - torch.arange(values.shape[dim], device=values.device)).clamp(min=0)
    shape = [size if axis in (0, dim) else 1 for axis, size in enumerate(values.shape)]
    return values.gather(dim, places.view(shape).expand_as(values))


TOO_SHORT = (
    "CTC needs a position for each target, and one more between equal neighbours. "
    "Give it more positions, or pass skip_unalignable=True"
)


def ctc_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = 0,
    label_smoothing: float = 0.0,
    skip_unalignable: bool = False,
    projection: Projection | None = None,
    reduction: Reduction = "mean",
    impl: Side = "optimized",
    backend: BackendWithoutTriton = "auto",
    validate: bool = True,
) -> Tensor:
    """Compute the CTC loss: the negative log-probability of all outputs that collapse to the targets.

    Other arguments and the result are those of `axe_loss`, but there is no Triton backend. "mean" divides by the total
    number of targets, whereas torch's CTC averages per-sentence means.

    Args:
        skip_unalignable: If true, a sentence with too few positions for its targets gets no loss and no gradient, and
            is left out of the means. If false, it raises an error. `ctc_can_align` finds such sentences.
    """
    check_options(label_smoothing=label_smoothing, reduction=reduction)
    chosen = choose_backend(impl, backend, logits.device, BackendWithoutTriton)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    if impl == "optimized":
        options = chosen, int(blank), float(label_smoothing), bool(skip_unalignable), False, bool(validate)
        return OPERATORS.loss(logits, sentences, projection, reduction, *options)
    logits, fits = project(logits, sentences, projection), _fits(sentences)
    sentences = _checked(logits.shape, sentences, blank, skip_unalignable, validate)
    alignable = sentences._replace(target_lengths=sentences.target_lengths * fits)
    losses = reference_ctc(logits, alignable, blank, label_smoothing).where(fits, 0)
    return reduce(losses, sentences.target_lengths, reduction, fits)


def ctc_can_align(targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
    """Tell which sentences CTC can align. The arguments are those of `axe_loss`.

    Returns:
        (B,) booleans: whether the sentence has a position for each target, and one more between equal neighbours.
    """
    m, n = (torch.as_tensor(lengths, device=targets.device) for lengths in (input_lengths, target_lengths))
    repeats = (targets[:, 1:] == targets[:, :-1]) & within(n, targets.shape[1])[:, 1:]
    return m >= n + repeats.sum(1)


def ctc_alignment(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int = 0,
    backend: BackendWithoutTriton = "auto",
    validate: bool = True,
) -> Alignment:
    """Find the most likely of the outputs that `ctc_loss` sums over (the Viterbi path).

    The arguments are those of `axe_loss`, and the result is that of `axe_alignment`. A sentence that cannot be aligned
    is -100 throughout.
    """
    chosen = choose_backend("optimized", backend, logits.device, BackendWithoutTriton)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    return OPERATORS.alignment(logits, sentences, chosen, int(blank), 0.0, True, True, bool(validate))


class CTCLoss(LossModule):
    """`ctc_loss` as a module. Its other options are described at `axe_loss`, and `fused` at `AXELoss`."""

    head = "upsampled_tokens"
    impl: Side
    backend: BackendWithoutTriton

    @takes_options_of(ctc_loss)
    def __init__(self, *, fused: Fused = False, **options: Any) -> None:
        super().__init__(ctc_loss, options)
        check_backend(self.impl, self.backend, BackendWithoutTriton)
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
        """Compute the loss of a batch. The arguments and the result are those of `ctc_loss`."""
        self.backend_used = choose_backend(self.impl, self.backend, logits.device, BackendWithoutTriton)
        batch = logits, targets, input_lengths, target_lengths
        return ctc_loss(*batch, projection=projection, **self._options_for(ctc_loss))

    def align(self, logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Alignment:
        """Find the best alignment of a batch. The arguments and the result are those of `ctc_alignment`."""
        return ctc_alignment(logits, targets, input_lengths, target_lengths, **self._options_for(ctc_alignment))


def _fits(sentences: Sentences) -> Tensor:
    return ctc_can_align(sentences.targets, sentences.input_lengths, sentences.target_lengths)


def _checked(shape: Sequence[int], sentences: Sentences, blank: int | None, skips: bool, validate: bool) -> Sentences:
    rules = [] if skips else [Requirement("input_lengths", sentences.input_lengths, ~_fits(sentences), TOO_SHORT)]
    return check_values(shape, sentences, *rules, blank=blank, validate=validate)


@dataclass(frozen=True, kw_only=True)
class _CTC(Gathered):
    skip_unalignable: bool

    def checked(self, shape: Sequence[int], sentences: Sentences) -> Sentences:
        return _checked(shape, sentences, self.blank, self.skip_unalignable, self.validate)

    def scored(self, sentences: Sentences) -> Tensor | None:
        return _fits(sentences) if self.skip_unalignable else None


def _backend_for(
    device: torch.device,
    backend: str,
    blank: int,
    label_smoothing: float,
    skip_unalignable: bool,
    only_best: bool,
    validate: bool,
) -> SequenceBackend:
    solver: Solver = best_path if only_best else weigh_paths
    if backend == "numba":
        from fastexp.losses import ctc_numba

        solver = partial(ctc_numba.weigh_paths, only_best=only_best)
    options: dict[str, Any] = {"blank": blank, "label_smoothing": label_smoothing, "validate": validate}
    return _CTC(solver=solver, backend=backend, skip_unalignable=skip_unalignable, **options)


OPERATORS = Operators("ctc", _backend_for, waits_for_host=True)
