"""Connectionist temporal classification (Graves et al., 2006), as Libovický and Helcl (2018) use it for translation.

The loss is -log of the probability of all outputs that give the targets once repeats are merged and blanks deleted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.losses.ctc import in_torch, reference
from fastexp.losses.sentences.form import Alignment, Form
from fastexp.losses.sentences.fused import Projection, project
from fastexp.losses.sentences.gathered import Gathered, Solver
from fastexp.losses.sentences.labels import (
    Lengths,
    Reduction,
    Rule,
    Sentences,
    as_sentences,
    check_values,
    reduce,
    within,
)
from fastexp.losses.sentences.operators import Operators
from fastexp.losses.sentences.options import Fused, LossModule, check_options, takes_options_of
from fastexp.protocols import Side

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
    losses = reference.ctc(logits, alignable, blank, label_smoothing).where(fits, 0)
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
    rules = [] if skips else [Rule("input_lengths", sentences.input_lengths, ~_fits(sentences), TOO_SHORT)]
    return check_values(shape, sentences, *rules, blank=blank, validate=validate)


@dataclass(frozen=True, kw_only=True)
class _CTC(Gathered):
    skip_unalignable: bool

    def checked(self, shape: Sequence[int], sentences: Sentences) -> Sentences:
        return _checked(shape, sentences, self.blank, self.skip_unalignable, self.validate)

    def scored(self, sentences: Sentences) -> Tensor | None:
        return _fits(sentences) if self.skip_unalignable else None


def _form(
    device: torch.device,
    backend: str,
    blank: int,
    label_smoothing: float,
    skip_unalignable: bool,
    only_best: bool,
    validate: bool,
) -> Form:
    solver: Solver = in_torch.best_path if only_best else in_torch.weigh_paths
    if backend == "numba":
        from fastexp.losses.ctc import in_numba

        solver = partial(in_numba.weigh_paths, only_best=only_best)
    options: dict[str, Any] = {"blank": blank, "label_smoothing": label_smoothing, "validate": validate}
    return _CTC(solver=solver, backend=backend, skip_unalignable=skip_unalignable, **options)


OPERATORS = Operators("ctc", _form, waits_for_host=True)
