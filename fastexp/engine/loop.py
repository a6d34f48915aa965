"""The one training loop."""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from fastexp.config.schema import Config
from fastexp.engine.checked import Checks
from fastexp.engine.device import Device
from fastexp.engine.draws import Draw, Position
from fastexp.engine.evaluation import evaluate
from fastexp.engine.gradients import clip_gradients
from fastexp.engine.loader import load
from fastexp.engine.parts import Parts
from fastexp.engine.recorder import Recorder
from fastexp.engine.schedule import lr_factor
from fastexp.engine.seeds import Stream, seed_generators
from fastexp.engine.stopwatch import Stopwatch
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

    def __post_init__(self) -> None:
        self._parameters = list(self.parts.task.parameters())
        self._peak_lrs = [group["lr"] for group in self._groups()]

    def fit(self, draws: Iterable[Draw], n_steps: int, *, validate: bool = True) -> None:
        """Train on `draws`, of which there are about `n_steps`. Validation also saves the checkpoints."""
        trainer = self.config.trainer
        unvalidated = None
        batches = load(self.parts.train, self.config.seed, draws, trainer.workers)
        with closing(batches), progress("Training", n_steps) as advance:
            for draw, batch in self.watch.iterate("data", batches):
                values = self._step(draw, batch)
                self.recorder.step(draw, values)
                advance(1, f"epoch {draw.epoch + 1}  loss {values['loss']:.4g}")
                if not validate:
                    continue
                unvalidated = draw.position_after
                if draw.step % trainer.validate_every == 0 if trainer.validate_every else draw.ends_epoch:
                    self._validate(unvalidated)
                    unvalidated = None
                elif trainer.checkpoint_every and draw.step % trainer.checkpoint_every == 0:
                    self.recorder.checkpoint(unvalidated)
        if unvalidated:
            self._validate(unvalidated)

    def _step(self, draw: Draw, batch: Any) -> dict[str, Any]:
        task, phase = self.parts.task, self.watch.phase
        self.checks.check_data(draw)
        with phase("data"):
            counts = task.counts(batch)
            batch = self.device.move(batch)

        with phase("forward"), self.device.autocast(), self.checks.checking_calls():
            seed_generators(self.config.seed, Stream.STEP, draw.step)
            sums, stats = task(batch, draw.step)
            loss = torch.stack([total.sum() / max(counts[term], 1) for term, total in sums.items()]).sum()
        with phase("backward"):
            loss.backward()

        with phase("optimizer"):
            values = {"loss": loss.item(), "grad_norm": clip_gradients(self._parameters, self.config.trainer.clip_norm)}
            _stop_unless_finite(values, draw.step)
            factor = lr_factor(self.config.schedule, draw.step, self.total_steps)
            for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
                group["lr"] = peak * factor
            self.checks.check_updates()
            for optimizer in self.parts.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return {**values, "lr": self._peak_lrs[0] * factor, "stats": {k: float(v) for k, v in stats.items()}}

    def _validate(self, position: Position) -> None:
        self.recorder.checkpoint(position)  # First, so that a failing validation loses no training.
        with self.watch.phase("validation"):
            scores = evaluate(self.parts.task, self.parts.dataset.open("val"), self.device)
        self.recorder.validation(position, scores)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.parts.optimizers for group in optimizer.param_groups]


def _stop_unless_finite(values: dict[str, float], step: int) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name} is non-finite ({value}) at step {step}, so the run stopped before the optimizer. "
                "Try a lower optimizer.lr, or look for an overflow in the loss."
            )
