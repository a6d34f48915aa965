"""Aligned cross entropy (Ghazvininejad et al., 2020, arXiv:2004.01655).

With c(i, j) = -log p_j(y_i) the cost of target i at position j, and e(j) = -log p_j(blank), the loss is A(n, m):

    A(0, 0) = 0
    A(i, j) = min(A(i-1, j-1) + c(i, j),                  align
                  A(i, j-1)   + e(j),                     skip the prediction: position j must say blank
                  A(i-1, j)   + delta * c(i, max(j, 1)))  skip the target: it is charged to position j as well

Ties go to the first of these moves.
"""

from typing import get_args

import torch
from torch import Tensor, nn

from fastexp.losses.axe import optimized, reference
from fastexp.losses.sequences import Lengths, Reduction, as_sentences, check_options, check_values, reduce
from fastexp.protocols import Side
from fastexp.support.backends import Backend, ChosenBackend, choose_backend
from fastexp.support.errors import ArgumentError, check_choice, check_range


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
    reduction: Reduction = "mean",
    impl: Side = "optimized",
    backend: Backend = "auto",
    validate: bool = True,
) -> Tensor:
    """Cross entropy, in nats, along the cheapest monotonic alignment of targets to positions.

    Args:
        logits: (B, M, V) unnormalised scores. Half precision is scored, and returned, in float32.
        targets: (B, N) token ids. Padding may hold anything, -100 included.
        input_lengths: (B,) positions of each sentence, from 1 to M.
        target_lengths: (B,) targets of each sentence, from 0 to N.
        blank: The id that an unused position must predict.
        delta: The weight of a target that shares its position with another.
        label_smoothing: This share of the loss is the cross entropy of every position against a uniform target.
        observed: (B, N) booleans. Where target i was shown to the model, it costs nothing at position i.
        reduction: "mean" over target tokens, "sentence_mean", "sum", or "none" for shape (B,).
        backend: Of the optimized form. "auto" is numba on the CPU and torch elsewhere.
        validate: Whether a bad id or length is named, for which the host waits for a GPU. Otherwise it is an assertion.
    """
    _check_options(delta, label_smoothing, reduction, impl, backend)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    check_range("blank", blank, at_least=0, below=logits.shape[2])
    if observed is not None:
        if observed.dtype != torch.bool or observed.shape != sentences.targets.shape:
            raise ArgumentError(
                f"observed must be booleans of the shape of targets, {tuple(sentences.targets.shape)}, "
                f"not {observed.dtype} {tuple(observed.shape)}."
            )
        observed = observed.to(logits.device)
    chosen = _choose_backend(impl, backend, logits.device)
    if chosen == "triton":
        from fastexp.losses.axe import in_triton

        losses = in_triton.axe(logits, sentences, observed, blank, delta, label_smoothing, validate)
    else:
        sentences = check_values(logits, sentences, blank=blank, validate=validate)
        arguments = logits, sentences, observed, blank, delta, label_smoothing
        losses = reference.axe(*arguments) if impl == "reference" else optimized.axe(*arguments, chosen)
    return reduce(losses, sentences.target_lengths, reduction)


class AXELoss(nn.Module):
    """`axe_loss` as a module."""

    head = "tokens_and_blanks"

    def __init__(
        self,
        *,
        blank: int = 0,
        delta: float = 1.0,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        impl: Side = "optimized",
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        super().__init__()
        _check_options(delta, label_smoothing, reduction, impl, backend)
        self.blank = blank
        self.delta = delta
        self.label_smoothing = label_smoothing
        self.reduction = reduction
        self.impl = impl
        self.backend = backend
        self.validate = validate
        self.backend_used: str | None = None

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        observed: Tensor | None = None,
    ) -> Tensor:
        self.backend_used = _choose_backend(self.impl, self.backend, logits.device)
        return axe_loss(
            logits,
            targets,
            input_lengths,
            target_lengths,
            blank=self.blank,
            delta=self.delta,
            label_smoothing=self.label_smoothing,
            observed=observed,
            reduction=self.reduction,
            impl=self.impl,
            backend=self.backend,
            validate=self.validate,
        )


def _check_options(delta: float, label_smoothing: float, reduction: str, impl: str, backend: str) -> None:
    check_range("delta", delta, above=0)
    check_options(label_smoothing, reduction)
    check_choice("impl", impl, get_args(Side))
    check_choice("backend", backend, get_args(Backend))


def _choose_backend(impl: Side, backend: Backend, device: torch.device) -> ChosenBackend:
    return "torch" if impl == "reference" else choose_backend(backend, device)
