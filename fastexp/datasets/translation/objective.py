"""The training objective: how the model and the loss are called, given the loss's head and `task.inputs`."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.datasets.translation.masking import glance, n_masked, shown_at_random
from fastexp.datasets.translation.search import Search
from fastexp.datasets.translation.split import TranslationBatch
from fastexp.datasets.translation.vocabulary import END, MASK, PAD, START
from fastexp.losses import ctc_can_align
from fastexp.losses.sentences.form import NOWHERE
from fastexp.losses.sentences.labels import within
from fastexp.models import AutoregressiveTransformer, NATransformer
from fastexp.protocols import SKIPPED, StepOutput
from fastexp.support.errors import InputError

Inputs = Literal["masked", "cmlm", "observed", "glancing"]
UPSAMPLED = "upsampled_tokens"
UNALIGNABLE = f"{SKIPPED}unalignable pairs, whose targets need more positions than task.upsample gives"


def check_inputs_fit(inputs: str, head: str, loss: Any) -> None:
    if head == UPSAMPLED and inputs in ("cmlm", "observed"):
        raise InputError(f"task.inputs={inputs} needs one position per target, unlike CTC. Use masked or glancing.")
    if inputs == "observed" and not _takes(loss, "observed"):
        raise InputError("task.inputs=observed needs a loss that takes `observed`: loss=axe or loss=cross_entropy.")


@dataclass(frozen=True)
class Objective:
    model: NATransformer
    loss: Any
    search: Search
    inputs: Inputs
    length_weight: float
    glance_ratios: tuple[float, float]
    total_steps: int

    def __post_init__(self) -> None:
        if getattr(self.loss, "fused", False) is True and not self._can_fuse:
            raise InputError("loss.fused=true needs a loss that takes `projection`, and a model with that attribute.")

    def counts(self, batch: TranslationBatch) -> dict[str, int]:
        n_targets = self._n_scored(batch)
        if self.search.upsample:
            return {"tokens": int(n_targets.sum()), UNALIGNABLE: int((n_targets == 0).sum())}
        if self.inputs == "cmlm" and self._spares_shown:
            n_targets = n_masked(batch.seeds, batch.target_lengths)
        return {"tokens": int(n_targets.sum()), "length": len(n_targets)}

    def __call__(self, batch: TranslationBatch, step: int) -> StepOutput:
        upsample = self.search.upsample
        lengths = batch.source_lengths * upsample if upsample else batch.target_lengths
        n_positions = batch.sources.shape[1] * upsample if upsample else batch.targets.shape[1]
        to_model: dict[str, Any] = {}
        to_loss: dict[str, Any] = {}
        stats = {}
        if self.inputs != "masked":
            tokens, is_shown = self._show(batch, lengths, n_positions, step)
            to_model["shown"], stats["shown_share"] = tokens.where(is_shown, MASK), is_shown.sum() / lengths.sum()
            if self._spares_shown:
                to_loss["observed"] = is_shown
        if self._fuses(batch.sources.device):
            to_model["project"], to_loss["projection"] = False, self.model.projection

        outputs, length_logits = self.model(batch.sources, batch.source_lengths, lengths, n_positions, **to_model)
        token_loss = self.loss(outputs, batch.targets, lengths, batch.target_lengths, **to_loss)
        sums, stats["token_loss"] = {"tokens": token_loss.float() * self._n_scored(batch).sum()}, token_loss.detach()
        if not upsample:
            length_loss = F.cross_entropy(length_logits.float(), lengths, reduction="sum")
            sums["length"], stats["length_loss"] = self.length_weight * length_loss, length_loss.detach() / len(lengths)
        return StepOutput(sums, stats)

    def _n_scored(self, batch: TranslationBatch) -> Tensor:
        """Return the (B,) numbers of targets that the loss averages over: 0 for a sentence that CTC cannot align."""
        if not self.search.upsample:
            return batch.target_lengths
        n_positions = batch.source_lengths * self.search.upsample
        return batch.target_lengths * ctc_can_align(batch.targets, n_positions, batch.target_lengths)

    @torch.no_grad()
    def _show(self, batch: TranslationBatch, lengths: Tensor, n_positions: int, step: int) -> tuple[Tensor, Tensor]:
        """Return the (B, M) tokens that the positions should predict, and the mask of those revealed to the model."""
        real = within(lengths, n_positions)
        if self.inputs != "glancing":
            return batch.targets, shown_at_random(batch.seeds, real, lengths - n_masked(batch.seeds, lengths))
        # Without cache_enabled=False, the training pass would reuse the weights cast here, which have no gradient.
        with torch.autocast(real.device.type, enabled=torch.is_autocast_enabled(real.device.type), cache_enabled=False):
            states, _ = self.model.encode(batch.sources, batch.source_lengths)
            logits = self.model.decode(states, batch.source_lengths, lengths, n_positions)
        if hasattr(self.loss, "align"):
            wanted = self.loss.align(logits, batch.targets, lengths, batch.target_lengths).tokens
        else:
            wanted = batch.targets.where(real, NOWHERE)
        first, last = self.glance_ratios
        ratio = first + (last - first) * min((step - 1) / max(self.total_steps - 1, 1), 1)
        return wanted, glance(batch.seeds, self.search.forbid(logits).argmax(-1), wanted, ratio)

    @cached_property
    def _spares_shown(self) -> bool:
        """Whether the loss receives `observed`. One that aligns needs all targets, so it does only on request."""
        return self.inputs == "observed" or (_takes(self.loss, "observed") and not hasattr(self.loss, "align"))

    @cached_property
    def _can_fuse(self) -> bool:
        return _takes(self.loss, "projection") and hasattr(self.model, "projection")

    def _fuses(self, device: torch.device) -> bool:
        fused = getattr(self.loss, "fused", False)
        return fused is True or (fused == "auto" and device.type == "cpu" and self._can_fuse)


@dataclass(frozen=True)
class NextToken:
    """An autoregressive model sees the targets behind a start token, and predicts them and an end token."""

    model: AutoregressiveTransformer
    loss: Any

    def counts(self, batch: TranslationBatch) -> dict[str, int]:
        return {"tokens": int(batch.target_lengths.sum()) + len(batch.targets)}

    def __call__(self, batch: TranslationBatch, step: int) -> StepOutput:
        targets = F.pad(batch.targets, (0, 1), value=PAD).scatter(1, batch.target_lengths[:, None], END)
        logits = self.model(batch.sources, batch.source_lengths, F.pad(batch.targets, (1, 0), value=START))
        lengths = batch.target_lengths + 1
        loss = self.loss(logits, targets, lengths, lengths)
        return StepOutput({"tokens": loss.float() * lengths.sum()}, {"token_loss": loss.detach()})


def _takes(loss: Any, argument: str) -> bool:
    return argument in inspect.signature(getattr(loss, "forward", loss)).parameters
