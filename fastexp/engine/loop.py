"""The one training loop."""

import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

from fastexp.engine.draws import Draw, Position
from fastexp.engine.evaluation import Evaluation, check_evaluation, evaluate
from fastexp.engine.feed import Feed
from fastexp.engine.loader import load
from fastexp.engine.monitors import profiling
from fastexp.engine.recorder import Recorder
from fastexp.engine.snapshots import snapshot
from fastexp.engine.step import Stepper
from fastexp.protocols import Split
from fastexp.support.signals import interruption
from fastexp.support.terminal import progress


@dataclass
class Trainer:
    step: Stepper
    recorder: Recorder
    fingerprint: str
    unvalidated: Position | None = None
    """Where the run stands, if it has trained since its last validation."""
    _saved_at: float = field(default_factory=time.monotonic)

    def fit(self, draws: Iterable[Draw], n_steps: int, *, saves: bool = True) -> None:
        """Train on `draws`, of which there are about `n_steps`. An interruption waits for the end of its step."""
        config, parts = self.step.config, self.step.parts
        batches = load(parts.train, config.seed, draws, self.step.sharing, config.trainer.workers)
        feed = Feed(batches, parts.task.counts, self.step.device)
        profiler = profiling(
            self.recorder.trace_file, config.trainer.profile_steps if self.step.ranks.is_first else None
        )
        with (
            interruption.deferred(saves),
            closing(batches),
            profiler as profile,
            progress("Training", n_steps) as advance,
        ):
            for delivery in self.step.watch.iterate("data", feed):
                draw, values = delivery.draw, self.step(delivery, feed.prefetch)
                self.recorder.step(draw, values)
                advance(1, f"epoch {draw.epoch + 1}  loss {values['loss']:.4g}")
                profile()
                if saves:
                    self._after(draw)
        if self.unvalidated:
            self.validate(self.unvalidated)

    def validate(self, position: Position) -> None:
        self._save(position, validates=True)  # First, so that a failing validation loses no training.
        if scores := self.validation_scores():
            self.recorder.validation(position, scores)
        self.unvalidated = None

    def validation_scores(self) -> Evaluation | None:
        """Only the first rank gets them."""
        with interruption.deferred(False), self.step.watch.phase("validation"):
            return evaluate(self.step, "val", self._validation_split)

    def check_validation(self, n_batches: int) -> None:
        with self.step.watch.phase("validation"):
            check_evaluation(self.step, "val", self._validation_split, n_batches)

    def _after(self, draw: Draw) -> None:
        trainer, self.unvalidated = self.step.config.trainer, draw.position_after
        is_due = trainer.checkpoint_every and draw.step % trainer.checkpoint_every == 0
        is_overdue = trainer.checkpoint_minutes and time.monotonic() - self._saved_at > 60 * trainer.checkpoint_minutes
        stops, is_overdue = map(any, zip(*self.step.ranks.gather((interruption.requested, is_overdue)), strict=True))
        if draw.step % trainer.validate_every == 0 if trainer.validate_every else draw.ends_epoch:
            self.validate(draw.position_after)
        elif stops or is_due or is_overdue:
            self._save(draw.position_after, validates=False)
        if stops:
            raise KeyboardInterrupt

    def _save(self, position: Position, *, validates: bool) -> None:
        with interruption.deferred():
            state = {**snapshot(self.step), "fingerprint": self.fingerprint, "validates": validates}
            self.recorder.checkpoint(position, state)
        self._saved_at = time.monotonic()

    @cached_property
    def _validation_split(self) -> Split:
        return self.step.parts.dataset.open("val")
