"""Aligned cross entropy (Ghazvininejad et al., 2020, arXiv:2004.01655).

With c(i, j) = -log p_j(y_i) the cost of target i at position j, and e(j) = -log p_j(blank), the loss is A(n, m):

    A(0, 0) = 0
    A(i, j) = min(A(i-1, j-1) + c(i, j),                  align
                  A(i, j-1)   + e(j),                     skip the prediction: position j must say blank
                  A(i-1, j)   + delta * c(i, max(j, 1)))  skip the target: it is charged to position j as well

Ties go to the first of these moves.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastexp.kernels.backends import Backend, ChosenBackend, check_backend, choose_backend
from fastexp.losses.axe import in_torch, reference
from fastexp.losses.sentences.fused import Projection, apply_form, logits_shape, project
from fastexp.losses.sentences.gathered import Alignment, Gathered
from fastexp.losses.sentences.labels import Lengths, Reduction, as_sentences, check_values, reduce
from fastexp.losses.sentences.options import Fused, LossModule, check_options, takes_options_of
from fastexp.protocols import Side
from fastexp.support.errors import check_choice as check_choice
from fastexp.support.errors import check_range

if TYPE_CHECKING:
    from fastexp.losses.axe.in_triton import InTriton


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
        projection: The output layer's (V, D) weight, or (weight, bias). `logits` are then its (B, M, D) inputs, and
            the optimized form never holds the logits of more than a few sentences.
        reduction: "mean" over target tokens, "sentence_mean", "sum", or "none" for shape (B,).
        backend: Of the optimized form. "auto" is numba on the CPU and torch elsewhere.
        validate: Whether a bad id or length is named, for which the host waits for a GPU. Otherwise it is an assertion.
    """
    check_options(delta=delta, label_smoothing=label_smoothing, reduction=reduction)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths, observed)
    chosen, shape = choose_backend(impl, backend, logits.device), logits_shape(logits, projection)
    check_range("blank", blank, at_least=0, below=shape[2])
    checks_itself = chosen == "triton" and projection is None
    if not checks_itself:
        sentences = check_values(shape, sentences, blank=blank, validate=validate)
    if impl == "reference":
        losses = reference.axe(project(logits, sentences, projection), sentences, blank, delta, label_smoothing)
    else:
        form = _form(chosen, blank, float(delta), float(label_smoothing), validate and checks_itself)
        losses = apply_form(form, logits, sentences, projection, reduction)
    return reduce(losses, sentences.target_lengths, reduction)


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
    """The path that `axe_loss` scores."""
    check_range("delta", delta, above=0)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    sentences = check_values(logits.shape, sentences, blank=blank, validate=validate)
    return _form(choose_backend("optimized", backend, logits.device), blank, float(delta), 0.0, False).align(
        logits, sentences
    )


class AXELoss(LossModule):
    """`axe_loss` as a module.

    Args:
        fused: Whether a run hands it the hidden states and the `projection`; "auto" is where that is faster.
    """

    head = "tokens_and_blanks"
    impl: Side
    backend: Backend

    @takes_options_of(axe_loss)
    def __init__(self, *, fused: Fused = False, **options: Any) -> None:
        super().__init__(axe_loss, options)
        check_backend(self.impl, self.backend)
        self.fused = fused
        self.backend_used: str | None = None

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        observed: Tensor | None = None,
        projection: Projection | None = None,
    ) -> Tensor:
        """Return `axe_loss` of a batch."""
        self.backend_used = choose_backend(self.impl, self.backend, logits.device)
        batch = logits, targets, input_lengths, target_lengths
        return axe_loss(*batch, observed=observed, projection=projection, **self._options_for(axe_loss))

    def align(self, logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Alignment:
        """Return `axe_alignment` of a batch."""
        return axe_alignment(logits, targets, input_lengths, target_lengths, **self._options_for(axe_alignment))


def _form(
    backend: ChosenBackend, blank: int, delta: float, label_smoothing: float, validate: bool
) -> "Gathered | InTriton":
    """Importing numba or Triton costs time and memory, which a run that needs the other one saves."""
    if backend == "triton":
        from fastexp.losses.axe.in_triton import InTriton

        return InTriton(blank, delta, label_smoothing, validate)
    if backend == "numba":
        from fastexp.losses.axe import in_numba

        return Gathered(partial(in_numba.best_path, delta=delta), blank, label_smoothing, may_read_values=True)
    return Gathered(partial(in_torch.best_path, delta=delta), blank, label_smoothing)
