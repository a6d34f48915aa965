"""Connectionist temporal classification (Graves et al., 2006), as Libovický and Helcl (2018) use it for translation.

The loss is -log of the probability of all outputs that give the targets once repeats are merged and blanks deleted.
"""

from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from fastexp.kernels.backends import BackendWithoutTriton, ChosenBackend, choose_backend
from fastexp.losses.ctc import in_torch, reference
from fastexp.losses.sentences.fused import Projection, apply_form, logits_shape, project
from fastexp.losses.sentences.gathered import Alignment, Gathered
from fastexp.losses.sentences.labels import (
    Lengths,
    Reduction,
    Rule,
    Sentences,
    as_sentences,
    check_options,
    check_values,
    reduce,
    within,
)
from fastexp.protocols import Side
from fastexp.support.errors import check_choice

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
    """Takes the arguments of `axe_loss`. So "mean" is over all targets, and not, as in torch, a mean of means.

    Args:
        skip_unalignable: A sentence with too few positions for its targets is refused, unless this is set. It then has
            no loss and no gradient, and is left out of the means. `ctc_can_align` tells which those are.
    """
    _check_options(label_smoothing, reduction, impl, backend)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    fits = _fits(sentences)
    rules = [] if skip_unalignable else [Rule("input_lengths", sentences.input_lengths, ~fits, TOO_SHORT)]
    sentences = check_values(logits_shape(logits, projection), sentences, *rules, blank=blank, validate=validate)
    if impl == "reference":
        alignable = sentences._replace(target_lengths=sentences.target_lengths * fits)
        losses = reference.ctc(project(logits, sentences, projection), alignable, blank, label_smoothing).where(fits, 0)
    else:
        all_paths = replace(_form(blank, choose_backend(backend, logits.device)), label_smoothing=label_smoothing)

        def form(logits: Tensor, sentences: Sentences, overwrite: bool) -> Tensor:
            return all_paths(logits, sentences, overwrite).where(_fits(sentences), 0)

        losses = apply_form(form, logits, sentences, projection, reduction)
    if reduction == "sentence_mean":
        return losses.sum() / fits.sum().clamp(min=1)
    return reduce(losses, sentences.target_lengths * fits, reduction)


def ctc_can_align(targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
    """(B,) booleans: whether a sentence has a position for each target, and one more between equal neighbours."""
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
    """The likeliest of the outputs that `ctc_loss` adds up."""
    check_choice("backend", backend, get_args(BackendWithoutTriton))
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    sentences = check_values(logits.shape, sentences, blank=blank, validate=validate)
    return _form(blank, choose_backend(backend, logits.device), only_best=True).align(logits, sentences)


class CTCLoss(nn.Module):
    """`ctc_loss` as a module. `fused` is as for `AXELoss`."""

    head = "upsampled_tokens"

    def __init__(
        self,
        *,
        blank: int = 0,
        label_smoothing: float = 0.0,
        skip_unalignable: bool = False,
        reduction: Reduction = "mean",
        impl: Side = "optimized",
        backend: BackendWithoutTriton = "auto",
        validate: bool = True,
        fused: bool | Literal["auto"] = False,
    ) -> None:
        super().__init__()
        _check_options(label_smoothing, reduction, impl, backend)
        self.blank = blank
        self.label_smoothing = label_smoothing
        self.skip_unalignable = skip_unalignable
        self.reduction = reduction
        self.impl = impl
        self.backend = backend
        self.validate = validate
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
        self.backend_used = "torch" if self.impl == "reference" else choose_backend(self.backend, logits.device)
        return ctc_loss(
            logits,
            targets,
            input_lengths,
            target_lengths,
            blank=self.blank,
            label_smoothing=self.label_smoothing,
            skip_unalignable=self.skip_unalignable,
            projection=projection,
            reduction=self.reduction,
            impl=self.impl,
            backend=self.backend,
            validate=self.validate,
        )

    def align(self, logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Alignment:
        labels = targets, input_lengths, target_lengths
        return ctc_alignment(logits, *labels, blank=self.blank, backend=self.backend, validate=self.validate)


def _check_options(label_smoothing: float, reduction: str, impl: str, backend: str) -> None:
    check_options(label_smoothing, reduction)
    check_choice("impl", impl, get_args(Side))
    check_choice("backend", backend, get_args(BackendWithoutTriton))


def _fits(sentences: Sentences) -> Tensor:
    return ctc_can_align(sentences.targets, sentences.input_lengths, sentences.target_lengths)


def _form(blank: int, backend: ChosenBackend, *, only_best: bool = False) -> Gathered:
    if backend == "numba":
        from fastexp.losses.ctc import in_numba

        return Gathered(partial(in_numba.weigh_paths, only_best=only_best), blank, may_read_values=True)
    return Gathered(partial(in_torch.weigh_paths, only_best=only_best), blank)
