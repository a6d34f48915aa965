"""The one training loop."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fastexp.config.schema import Config
from fastexp.engine.checked import Checks
from fastexp.engine.device import Device, read_scalars
from fastexp.engine.draws import Draw, Position
from fastexp.engine.evaluation import evaluate
from fastexp.engine.feed import Delivery, Feed
from fastexp.engine.gradients import LossScale, gradient_norm, scale_gradients
from fastexp.engine.loader import load
from fastexp.engine.parts import Parts
from fastexp.engine.recorder import Recorder
from fastexp.engine.schedule import lr_factor
from fastexp.engine.seeds import Stream, seed_generators
from fastexp.engine.stopwatch import Stopwatch
from fastexp.protocols import Split
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress


@dataclass
class Trainer:
    config: Config
    parts: Parts
    device: Device
    checks: Checks
    recorder: Recorder
    watch: Stopwatch
    total_steps: int
    loss_scale: LossScale | None

    def __post_init__(self) -> None:
        self._parameters = list(self.parts.task.parameters())
        self._peak_lrs = [group["lr"] for group in self._groups()]

    def fit(self, draws: Iterable[Draw], n_steps: int, *, validate: bool = True) -> None:
        """Train on `draws`, of which there are about `n_steps`. Validation also saves the checkpoints."""
        trainer = self.config.trainer
        unvalidated = None
        batches = load(self.parts.train, self.config.seed, draws, trainer.workers)
        feed = Feed(batches, self.parts.task.counts, self.device)
        with closing(batches), progress("Training", n_steps) as advance:
            for delivery in self.watch.iterate("data", feed):
                draw, values = delivery.draw, self._step(delivery, feed.prefetch)
                self.recorder.step(draw, values)
                advance(1, f"epoch {draw.epoch + 1}  loss {values['loss']:.4g}")
                if not validate:
                    continue
                unvalidated = draw.position_after
                if draw.step % trainer.validate_every == 0 if trainer.validate_every else draw.ends_epoch:
                    self._validate(unvalidated)
                    unvalidated = None
                elif trainer.checkpoint_every and draw.step % trainer.checkpoint_every == 0:
                    self.recorder.checkpoint(unvalidated, self.loss_scale)
        if unvalidated:
            self._validate(unvalidated)

    def _step(self, delivery: Delivery, prefetch: Callable[[], None]) -> dict[str, Any]:
        (draw, counts, batch), phase = delivery, self.watch.phase
        scale = self.loss_scale.value if self.loss_scale else 1.0
        self.checks.check_data(draw)
        with phase("forward"), self.device.autocast(), self.checks.checking_calls():
            seed_generators(self.config.seed, Stream.STEP, draw.step)
            sums, stats = self.parts.task(batch, draw.step)
            loss = torch.stack([total.sum() / max(counts[term], 1) for term, total in sums.items()]).sum()
        with phase("backward"):
            (loss * scale if self.loss_scale else loss).backward()
        with phase("optimizer"):
            norm = gradient_norm(self._parameters)
            with phase("data"):
                prefetch()
            loss_value, scaled_norm, *numbers = read_scalars([loss, norm, *stats.values()])
            values = {"loss": loss_value, "grad_norm": scaled_norm / scale}
            lr = self._set_learning_rates(draw.step)
            if self.loss_scale and math.isfinite(values["loss"]) and self.loss_scale.overflowed(values["grad_norm"]):
                self.parts.task.zero_grad()
            else:
                _stop_unless_finite(values, draw.step)
                self._update(values["grad_norm"], scale)
        scaling = {"loss_scale": scale} if self.loss_scale else {}
        return {**values, "lr": lr, **scaling, "stats": dict(zip(stats, numbers, strict=True))}

    def _set_learning_rates(self, step: int) -> float:
        factor = lr_factor(self.config.schedule, step, self.total_steps)
        for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
            group["lr"] = peak * factor
        return float(self._peak_lrs[0] * factor)

    def _update(self, norm: float, scale: float) -> None:
        limit = self.config.trainer.clip_norm
        scale_gradients(self._parameters, (limit / norm if limit is not None and norm > limit else 1) / scale)
        self.checks.check_updates()
        for optimizer in self.parts.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def _validate(self, position: Position) -> None:
        self.recorder.checkpoint(position, self.loss_scale)  # First, so that a failing validation loses no training.
        with self.watch.phase("validation"):
            scores = evaluate(self.parts.task, self._validation_split, self.device)
        self.recorder.validation(position, scores)

    @cached_property
    def _validation_split(self) -> Split:
        return self.parts.dataset.open("val")

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.parts.optimizers for group in optimizer.param_groups]


def _stop_unless_finite(values: dict[str, float], step: int) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name} is non-finite ({value}) at step {step}, so the run stopped before the optimizer. "
                "Try a lower optimizer.lr, or look for an overflow in the loss."
            )
