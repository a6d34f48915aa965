"""Order-agnostic cross entropy (Du, Tu and Jiang, 2021, arXiv:2106.05093).

The loss is the cross entropy under the cheapest one-to-one matching of targets to positions, in any order.
"""

import math
from functools import partial
from typing import Literal, get_args

from torch import Tensor, nn

from fastexp.losses.oaxe import in_scipy, reference
from fastexp.losses.sentences.fused import Projection, apply_form, logits_shape, project
from fastexp.losses.sentences.gathered import Alignment, Gathered
from fastexp.losses.sentences.labels import Lengths, Reduction, as_sentences, check_options, check_values, reduce
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice, check_range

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
    """Takes the arguments of `axe_loss`, but every sentence needs as many positions as it has targets.

    The matching is found on the host, which therefore waits for a GPU.

    Args:
        truncation: A matched target whose probability is below this costs nothing. It is for a trained model.
    """
    _check_options(truncation, label_smoothing, reduction, impl)
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    sentences = check_values(logits_shape(logits, projection), sentences, blank=None, validate=validate)
    if impl == "reference":
        losses = reference.oaxe(project(logits, sentences, projection), sentences, truncation, label_smoothing)
    else:
        match = partial(in_scipy.best_matching, max_cost=-math.log(truncation) if truncation else math.inf)
        losses = apply_form(Gathered(match, 0, label_smoothing, True), logits, sentences, projection, reduction)
    return reduce(losses, sentences.target_lengths, reduction)


def oaxe_alignment(
    logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, *, validate: bool = True
) -> Alignment:
    """The matching that `oaxe_loss` scores."""
    sentences = as_sentences(logits, targets, input_lengths, target_lengths)
    sentences = check_values(logits.shape, sentences, blank=None, validate=validate)
    return Gathered(in_scipy.best_matching, 0).align(logits, sentences)


class OaXELoss(nn.Module):
    """`oaxe_loss` as a module.

    Args:
        truncation: None is the paper's 0.15 for a `pretrained` model, and otherwise 0.
        pretrained: Whether the model has been trained before. A run sets it, by whether it has `init_from`.
        fused: Whether a run hands it the hidden states and the `projection`; "auto" is where that is faster.
    """

    head = "tokens"

    def __init__(
        self,
        *,
        truncation: float | None = 0.0,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        impl: Side = "optimized",
        validate: bool = True,
        pretrained: bool = True,
        fused: bool | Literal["auto"] = False,
    ) -> None:
        super().__init__()
        self.truncation = PAPERS_TRUNCATION * pretrained if truncation is None else truncation
        _check_options(self.truncation, label_smoothing, reduction, impl)
        if self.truncation and not pretrained:
            raise ArgumentError(
                "truncation would drop every target of an untrained model, which then learns nothing. "
                "Start from a trained one, with init_from=RUN."
            )
        self.label_smoothing = label_smoothing
        self.reduction = reduction
        self.impl = impl
        self.validate = validate
        self.fused = fused
        self.backend_used = "torch"

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        projection: Projection | None = None,
    ) -> Tensor:
        return oaxe_loss(
            logits,
            targets,
            input_lengths,
            target_lengths,
            truncation=self.truncation,
            label_smoothing=self.label_smoothing,
            projection=projection,
            reduction=self.reduction,
            impl=self.impl,
            validate=self.validate,
        )

    def align(self, logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Alignment:
        return oaxe_alignment(logits, targets, input_lengths, target_lengths, validate=self.validate)


def _check_options(truncation: float, label_smoothing: float, reduction: str, impl: str) -> None:
    check_range("truncation", truncation, at_least=0, below=1)
    check_options(label_smoothing, reduction)
    check_choice("impl", impl, get_args(Side))
