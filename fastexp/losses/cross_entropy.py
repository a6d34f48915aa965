"""Cross entropy of each position against the target at the same position."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastexp.kernels.tensors import working_dtype
from fastexp.losses.sequences import (
    Lengths,
    LossModule,
    Reduction,
    as_sentences,
    check_options,
    check_values,
    reduce,
    takes_options_of,
    within,
)


def cross_entropy_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    label_smoothing: float = 0.0,
    observed: Tensor | None = None,
    reduction: Reduction = "mean",
    validate: bool = True,
) -> Tensor:
    """Compute the cross entropy of each position against the target at the same position.

    The arguments and the result are those of `axe_loss`, but `input_lengths` must equal `target_lengths`. An `observed`
    position costs nothing, but still counts in the denominator of the mean.
    """
    check_options(label_smoothing=label_smoothing, reduction=reduction)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths, observed)
    targets, _, target_lengths, observed = check_values(logits.shape, sentences, blank=None, validate=validate)
    width = min(logits.shape[1], targets.shape[1])
    scored = within(target_lengths, width)
    if observed is not None:
        scored &= ~observed[:, :width]
    # Padding may hold NaN or -inf, which `ignore_index` alone would let into the gradient.
    costs = F.cross_entropy(
        logits[:, :width].where(scored[..., None], 0).flatten(0, 1).to(working_dtype(logits)),
        targets[:, :width].where(scored, -100).flatten(),
        label_smoothing=label_smoothing,
        reduction="none",
    )
    return reduce(costs.view(scored.shape).sum(1), target_lengths, reduction)


class CrossEntropyLoss(LossModule):
    """`cross_entropy_loss` as a module. Its options are described at `axe_loss`."""

    head = "tokens"

    @takes_options_of(cross_entropy_loss)
    def __init__(self, **options: Any) -> None:
        super().__init__(cross_entropy_loss, options)

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        observed: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss of a batch. The arguments and the result are those of `cross_entropy_loss`."""
        batch = logits, targets, input_lengths, target_lengths
        return cross_entropy_loss(*batch, observed=observed, **self._options_for(cross_entropy_loss))
