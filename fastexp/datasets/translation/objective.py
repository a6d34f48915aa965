"""The training objective: how the model and the loss are called, given the loss's head and `task.inputs`."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.datasets.translation.batches import TranslationBatch
from fastexp.datasets.translation.decoding import MaskPredict
from fastexp.datasets.translation.vocabulary import END, MASK, PAD, START
from fastexp.losses import ctc_can_align
from fastexp.losses.sequences import NOWHERE, within
from fastexp.models import AutoregressiveTransformer, NATransformer
from fastexp.protocols import SKIPPED, LossMembers, ModelMembers, StepOutput
from fastexp.support.errors import InputError

# Choosing the target tokens to reveal to the decoder in training. The randomness depends only on each row's seed.

# SplitMix64's constants, as signed numbers.
STRIDE, *MULTIPLIERS = (value - (1 << 64) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
DRAW_BITS = 31


def n_masked(seeds: Tensor, lengths: Tensor) -> Tensor:
    """Return how many tokens CMLM masks (Ghazvininejad et al., 2019): uniform from 1 to the sentence's length."""
    return 1 + _draws(seeds, 1)[:, 0] % lengths


def shown_at_random(seeds: Tensor, candidates: Tensor, n_shown: Tensor) -> Tensor:
    """Return a (B, M) mask that selects `n_shown` of each row's `candidates` at random."""
    draws = _draws(seeds, 1 + candidates.shape[1])[:, 1:]
    return draws.where(candidates, 1 << DRAW_BITS).argsort(stable=True).argsort() < n_shown[:, None]


def glance(seeds: Tensor, predicted: Tensor, wanted: Tensor, ratio: float) -> Tensor:
    """Reveal `ratio` times as many tokens as were mispredicted (GLAT, Qian et al., 2021). `wanted` < 0 is padding."""
    n_wrong = ((predicted != wanted) & (wanted >= 0)).sum(1)
    return shown_at_random(seeds, wanted >= 0, (n_wrong * ratio + 1e-4).long())


def _draws(seeds: Tensor, count: int) -> Tensor:
    """Return (B, count) random integers. A torch generator's would depend on the batch's shape and on the device."""
    values = seeds[:, None] + STRIDE * torch.arange(1, count + 1, device=seeds.device)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        values = (values ^ _top_bits(values, 64 - shift)) * multiplier
    return _top_bits(values, DRAW_BITS)


def _top_bits(values: Tensor, n_bits: int) -> Tensor:
    return (values >> (64 - n_bits)) & ((1 << n_bits) - 1)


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
    search: MaskPredict
    inputs: Inputs
    length_weight: float
    glance_ratios: tuple[float, float]
    total_steps: int

    def __post_init__(self) -> None:
        if LossMembers(self.loss).fused is True and not self._can_fuse:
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
        if LossMembers(self.loss).align:
            wanted = self.loss.align(logits, batch.targets, lengths, batch.target_lengths).tokens
        else:
            wanted = batch.targets.where(real, NOWHERE)
        first, last = self.glance_ratios
        ratio = first + (last - first) * min((step - 1) / max(self.total_steps - 1, 1), 1)
        return wanted, glance(batch.seeds, self.search.forbid(logits).argmax(-1), wanted, ratio)

    @cached_property
    def _spares_shown(self) -> bool:
        """Whether the loss receives `observed`. One that aligns needs all targets, so it does only on request."""
        return self.inputs == "observed" or (_takes(self.loss, "observed") and not LossMembers(self.loss).align)

    @cached_property
    def _can_fuse(self) -> bool:
        return _takes(self.loss, "projection") and ModelMembers(self.model).projection is not None

    def _fuses(self, device: torch.device) -> bool:
        fused = LossMembers(self.loss).fused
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
