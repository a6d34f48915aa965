"""What a run writes as it goes: its steps, validations, checkpoints and measurements."""

import math
import os
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.draws import Draw, Position
from fastexp.engine.evaluation import Evaluation
from fastexp.engine.loss_timer import LOSS_SPAN
from fastexp.engine.monitors import Board
from fastexp.engine.parts import Parts
from fastexp.engine.stopwatch import Stopwatch
from fastexp.run_folder import STEP_PHASES, RunFolder
from fastexp.support.files import to_json
from fastexp.support.memory import MemoryTrace, PeakMemory
from fastexp.support.terminal import log


class Recorder:
    def __init__(self, folder: RunFolder, config: Config, parts: Parts, watch: Stopwatch, *, writes: bool) -> None:
        """Only the first rank `writes`."""
        self._writes = writes
        self._folder, self._config, self._parts, self._watch = folder, config, parts, watch
        self._memory, self._trace = PeakMemory(), MemoryTrace()
        self._steps = self._own_steps = self._timed_samples = 0
        self._timed_s = self._loss_s = self._around_loss_s = 0.0
        self._untimed: deque[dict[str, Any]] = deque()
        self._metrics: dict[str, float] = {}
        self._signatures: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._files: dict[Path, BinaryIO] = {}
        self._skipped: Counter[str] = Counter()
        self._tuned: dict[str, Any] = {}
        self.best: list[tuple[float, int]] = []
        """The merit and step of the best validations, from the very best. A tie goes to the later, trained longer."""

    @property
    def peak_rss_mb(self) -> float:
        return self._memory.peak_rss_mb

    @property
    def trace_file(self) -> Path:
        return self._folder.path / "trace.json"

    @cached_property
    def _board(self) -> Board | None:
        wanted = self._writes and self._config.trainer.tensorboard
        return Board(self._folder.path / "tensorboard", self._steps + 1) if wanted else None

    def step(self, draw: Draw, values: Mapping[str, Any]) -> None:
        """On a GPU its line is written a step later, once its times are known."""
        where = {"step": draw.step, "epoch": draw.epoch + 1}
        self._untimed.append({**where, **values, "batch": draw.digest, "samples": len(draw.indices)})
        for what, count in values.get("skipped", {}).items():
            if what not in self._skipped:
                log.warning(f"From step {draw.step:,}, training skips some {what}.")
            self._skipped[what] += count
        self._trace.sample()
        if self._board:
            self._board.add("train", draw.step, values)
        self._watch.end_lap()
        self._write_steps(wait=False)
        if self._config.trainer.workers:
            self._memory.sample_children(force=self._own_steps < 4 or draw.ends_epoch)

    def _write_steps(self, *, wait: bool) -> None:
        for lap in self._watch.collect(wait=wait):
            if not self._untimed:  # What followed the last step.
                continue
            record, times = self._untimed.popleft(), {phase: lap[phase] for phase in STEP_PHASES if phase in lap}
            if self._own_steps == 1:  # The first step imports and compiles, so it counts only while it is the only one.
                self._timed_samples, self._timed_s, self._loss_s, self._around_loss_s = 0, 0.0, 0.0, 0.0
            self._steps, self._own_steps = self._steps + 1, self._own_steps + 1
            self._timed_samples += record["samples"]
            self._timed_s += sum(times.values())
            if LOSS_SPAN in lap:
                self._loss_s += lap[LOSS_SPAN]
                self._around_loss_s += sum(times.values())
            if self._writes:
                self._append(self._folder.steps_file, {**record, "time_s": times})

    def validation(self, position: Position, scores: Evaluation) -> None:
        """Keeps the weights if they are the best so far, or among those to be averaged."""
        self._append(self._folder.validation_file, {"step": position.step, **scores.values})
        if self._board:
            self._board.add("val", position.step, scores.values)
        n_kept, entry = self._config.trainer.average_best, (self.merit(scores), position.step)
        self.best = sorted({*self.best, entry}, reverse=True)[:n_kept]
        log.info(f"Step {position.step:,}: {self._headline('val', scores)}{'  (best)' * (entry == self.best[0])}")
        with self._watch.phase("checkpoint"):
            if entry == self.best[0]:
                self._keep("val", scores)
                checkpoints.save(self._folder.checkpoint_file("best"), self._for_prediction(position))
            if n_kept > 1 and entry in self.best:
                checkpoints.save(self._folder.kept_checkpoint_file(position.step), self._for_prediction(position))

    def merit(self, scores: Evaluation) -> float:
        """The monitored metric, such that more is better."""
        metric, maximize = self._parts.task.monitor
        value = scores.values[metric]
        return -math.inf if math.isnan(value) else value if maximize else -value

    def improvement(self, what: str, position: Position, scores: Evaluation | None, tuned: Mapping[str, Any]) -> None:
        """After training: the task as it now stands becomes the best checkpoint. It has `scores` if they changed."""
        log.info(f"{what}: {self._headline('val', scores)}" if scores else what)
        if scores:
            self._keep("val", scores)
        self._tuned |= tuned
        with self._watch.phase("checkpoint"):
            checkpoints.save(self._folder.checkpoint_file("best"), self._for_prediction(position))

    def test(self, scores: Evaluation) -> None:
        log.info(f"The best checkpoint: {self._headline('test', scores)}")
        self._keep("test", scores)

    def checkpoint(self, position: Position, state: dict[str, Any]) -> None:
        self._write_steps(wait=True)
        if not self._writes:
            return
        own: dict[str, Any] = {"steps": self._steps, "metrics": self._metrics, "signatures": self._signatures}
        own |= {"best": self.best, "skipped": dict(self._skipped), "digests": self._digests}
        with self._watch.phase("checkpoint"):
            for file in self._files.values():  # After a power cut, the records must reach as far as the checkpoint.
                os.fsync(file.fileno())
            content = {**self._for_prediction(position), **state, "recorder": own}
            checkpoints.save(self._folder.checkpoint_file("last"), content)
            # Only now, since a resumed run goes back to the ranking in this checkpoint.
            pattern, kept = self._folder.kept_checkpoint_file("*"), [step for _, step in self.best]
            for outdone in {*pattern.parent.glob(pattern.name)} - {*map(self._folder.kept_checkpoint_file, kept)}:
                outdone.unlink()

    def restore(self, saved: dict[str, Any]) -> None:
        self._steps, self._metrics, self._signatures = saved["steps"], saved["metrics"], saved["signatures"]
        self.best, self._skipped = saved["best"], Counter(saved["skipped"])
        self._digests = saved.get("digests", {})

    def summary(self) -> dict[str, Any]:
        self._watch.end_lap()
        self._write_steps(wait=True)
        if board := vars(self).get("_board"):
            board.close()
        while self._files:
            with suppress(OSError):  # A full disk has been reported by the write that it stopped.
                self._files.popitem()[1].close()
        for what, count in self._skipped.items():
            log.warning(f"Over all epochs, training skipped {count:,} {what}.")
        task = self._parts.task
        parts = {"dataset": self._parts.dataset, "sampler": self._parts.sampler, "model": task.model, "loss": task.loss}
        parts["optimizer"] = self._parts.optimizers[0]
        return {
            "steps": self._steps,
            "metrics": self._metrics,
            "headline_metrics": list(task.headline_metrics),
            "monitor": f"val/{task.monitor.metric}",
            "signatures": self._signatures,
            "evaluation_digests": self._digests,
            "best_step": self.best[0][1] if self.best else None,
            "tuned": {f"task.{key}": value for key, value in self._tuned.items()},
            "skipped": dict(self._skipped),
            "samples_per_s": self._timed_samples / self._timed_s if self._timed_s else None,
            "loss_share": self._loss_s / self._around_loss_s if self._loss_s else None,
            "rss_mb_by_second": self._trace.samples,
            "backends": {name: part.backend_used for name, part in parts.items() if hasattr(part, "backend_used")},
        }

    def _for_prediction(self, position: Position) -> dict[str, Any]:
        return {
            **position._asdict(),
            "weights": self._parts.task.state_dict(),
            "config": {"model": self._config.model, "task": self._config.task | self._tuned, "seed": self._config.seed},
            "head": self._parts.head,
            "info": self._parts.dataset.info,
        }

    def _keep(self, split: str, scores: Evaluation) -> None:
        self._metrics |= {f"{split}/{name}": value for name, value in scores.values.items()}
        self._signatures |= scores.signatures
        self._digests[split] = scores.digest

    def _headline(self, split: str, scores: Evaluation) -> str:
        return "  ".join(f"{split}/{name} {scores.values[name]:.4g}" for name in self._parts.task.headline_metrics)

    def _append(self, path: Path, record: Mapping[str, Any]) -> None:
        if path not in self._files:
            self._files[path] = path.open("ab")
        self._files[path].write(to_json(record).encode() + b"\n")
        self._files[path].flush()
