"""AXE as a fairseq criterion: `--user-dir examples/fairseq_axe --criterion axe`.

README.md has the set-up.
"""

from argparse import ArgumentParser
from typing import Any

import torch.nn.functional as F
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.logging import metrics
from torch import Tensor

from fastexp.losses import axe_loss


@register_criterion("axe")
class AXECriterion(FairseqCriterion):  # type: ignore[misc]
    """For `--task translation_lev`. The padding id is the blank: it is never a target, and fairseq never prints it."""

    def __init__(self, task: Any, axe_delta: float, label_smoothing: float) -> None:
        super().__init__(task)
        self.delta, self.label_smoothing = axe_delta, label_smoothing

    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        parser.add_argument("--axe-delta", type=float, default=2.0, help="the factor on a target that is skipped")
        # fairseq's non-autoregressive models read this option, and rely on the criterion to declare it.
        parser.add_argument("--label-smoothing", type=float, default=0.0)

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> tuple[Tensor, int, dict[str, Any]]:
        source, targets = sample["net_input"], sample["target"]
        outputs = model(source["src_tokens"], source["src_lengths"], sample["prev_target"], targets)
        logits, length, n = outputs["word_ins"]["out"], outputs["length"], targets.ne(self.padding_idx).sum(1)
        axe = axe_loss(
            logits, targets, n, n, blank=self.padding_idx, delta=self.delta, label_smoothing=self.label_smoothing
        )
        loss = axe + length["factor"] * F.cross_entropy(length["out"].float(), length["tgt"])
        counts = {"ntokens": sample["ntokens"], "nsentences": len(n), "sample_size": 1}
        return loss, 1, {"loss": loss.detach(), "axe": axe.detach(), **counts}

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        n_batches = sum(output.get("sample_size", 0) for output in logging_outputs)
        for name in ("loss", "axe"):
            total = sum(output.get(name, 0) for output in logging_outputs)
            metrics.log_scalar(name, total / n_batches, n_batches, round=3)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
