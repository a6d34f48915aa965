"""Cross entropy of each position against the target at the same position."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.labels import (
    Lengths,
    Reduction,
    as_sentences,
    check_options,
    check_values,
    reduce,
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
    """Takes the arguments of `axe_loss`, but every sentence needs as many positions as it has targets."""
    check_options(label_smoothing, reduction)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths, observed)
    targets, _, target_lengths, observed = check_values(logits.shape, sentences, blank=None, validate=validate)
    width = min(logits.shape[1], targets.shape[1])
    scored = within(target_lengths, width)
    if observed is not None:
        scored &= ~observed[:, :width]
    costs = F.cross_entropy(
        logits[:, :width].flatten(0, 1).to(working_dtype(logits)),
        targets[:, :width].where(scored, -100).flatten(),
        label_smoothing=label_smoothing,
        reduction="none",
    )
    return reduce(costs.view(scored.shape).sum(1), target_lengths, reduction)


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss` as a module."""

    head = "tokens"

    def __init__(self, *, label_smoothing: float = 0.0, reduction: Reduction = "mean", validate: bool = True) -> None:
        super().__init__()
        check_options(label_smoothing, reduction)
        self.label_smoothing = label_smoothing
        self.reduction = reduction
        self.validate = validate

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        observed: Tensor | None = None,
    ) -> Tensor:
        return cross_entropy_loss(
            logits,
            targets,
            input_lengths,
            target_lengths,
            label_smoothing=self.label_smoothing,
            observed=observed,
            reduction=self.reduction,
            validate=self.validate,
        )
