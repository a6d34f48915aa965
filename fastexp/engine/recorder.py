"""What a run writes as it goes: its steps, its scores and its measurements."""

import os
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine.build import Parts
from fastexp.engine.data import GlobalBatch
from fastexp.engine.evaluation import Evaluation
from fastexp.engine.stopwatch import LOSS_SPAN, Stopwatch, n_compiled_graphs
from fastexp.protocols import Logger, PairMembers
from fastexp.runs.folder import STEP_PHASES, Result, RunFolder
from fastexp.support.config_keys import flatten
from fastexp.support.files import naming, to_json
from fastexp.support.memory import MemoryTrace, PeakMemory
from fastexp.support.terminal import log


class Recorder:
    def __init__(self, folder: RunFolder, config: Config, parts: Parts, watch: Stopwatch, *, writes: bool) -> None:
        # Only the first rank `writes`.
        self._writes = writes
        self._folder, self._config, self._parts, self._watch = folder, config, parts, watch
        self._memory, self._trace = PeakMemory(), MemoryTrace()
        self._steps = self._own_steps = self._timed_samples = 0
        self._n_graphs = n_compiled_graphs()
        self._timed_s = self._loss_s = self._around_loss_s = 0.0
        self._untimed: deque[dict[str, Any]] = deque()
        self._metrics: dict[str, float] = {}
        self._signatures: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._speed: dict[str, float] = {}
        self._files: dict[Path, BinaryIO] = {}
        self._skipped: Counter[str] = Counter()

    @property
    def peak_rss_mb(self) -> float:
        return self._memory.peak_rss_mb

    @property
    def _headline_metrics(self) -> list[str]:
        """A task may know them only once it has seen its model's output."""
        return list(self._parts.task.headline_metrics or [self._parts.task.monitor.metric])

    @cached_property
    def _logger(self) -> Logger | None:
        """Built at first use, when the step to resume from is known. A sweep's checked job is no run to track."""
        config = self._config
        if not self._writes or config.check.settles or not config.logger:
            return None
        facts = {"folder": self._folder.path, "config": flatten(asdict(config)), "first_step": self._steps + 1}
        logger: Logger = Component("logger", config.logger).given(facts).build()
        return logger

    def _track(self, group: str, step: int, values: Mapping[str, Any]) -> None:
        if self._logger is not None:
            numbers = {f"{group}/{key}": x for key, x in flatten(values).items() if isinstance(x, int | float)}
            self._logger.log(step, numbers)

    def step(self, batch: GlobalBatch, values: Mapping[str, Any]) -> None:
        # On a GPU its line is written a step later, once its times are known.
        where = {"step": batch.step, "epoch": batch.epoch + 1}
        self._untimed.append({**where, **values, "batch": batch.digest, "samples": len(batch.indices)})
        if (n_graphs := n_compiled_graphs()) > self._n_graphs:
            self._untimed[-1]["compiled"], self._n_graphs = True, n_graphs
        for what, count in values.get("skipped", {}).items():
            if what not in self._skipped:
                log.warning(f"From step {batch.step:,}, training skips some {what}.")
            self._skipped[what] += count
        self._trace.sample()
        self._track("train", batch.step, values)
        self._watch.end_lap()
        self._write_steps(wait=False)
        if self._config.trainer.workers:
            self._memory.sample_children(force=self._own_steps < 4 or batch.ends_epoch)

    def _write_steps(self, *, wait: bool) -> None:
        for lap in self._watch.collect(wait=wait):
            if not self._untimed:  # What followed the last step.
                continue
            record, times = self._untimed.popleft(), {phase: lap[phase] for phase in STEP_PHASES if phase in lap}
            if self._own_steps == 1:  # The first step imports and compiles, so it counts only while it is the only one.
                self._timed_samples, self._timed_s, self._loss_s, self._around_loss_s = 0, 0.0, 0.0, 0.0
            self._steps, self._own_steps = self._steps + 1, self._own_steps + 1
            if self._own_steps == 1 or "compiled" not in record:
                self._timed_samples += record["samples"]
                self._timed_s += sum(times.values())
            if LOSS_SPAN in lap:
                self._loss_s += lap[LOSS_SPAN]
                self._around_loss_s += sum(times.values())
            if self._writes:
                self._append(self._folder.steps_file, {**record, "time_s": times})

    def validation(self, step: int, scores: Evaluation, *, is_best: bool) -> None:
        self._append(self._folder.validation_file, {"step": step, **scores.values})
        self._track("val", step, scores.values)
        self._n_graphs = n_compiled_graphs()
        if is_best:
            self.keep(f"Step {step:,}", "val", scores, remark="  (best)")
        else:
            log.info(f"Step {step:,}: {self._headline('val', scores)}")

    def keep(self, what: str, split: str, scores: Evaluation, remark: str = "") -> None:
        """Make these the run's scores on that split."""
        log.info(f"{what}: {self._headline(split, scores)}{remark}")
        self._metrics |= {f"{split}/{name}": value for name, value in scores.values.items()}
        self._signatures |= scores.signatures
        self._digests[split] = scores.digest
        if split != "val":
            self._track(split, self._steps, scores.values)

    def keep_speed(self, speed: dict[str, float]) -> None:
        # Apart from the metrics, which equal runs must have equal.
        log.info("Inference: " + "  ".join(f"{name} {value:.4g}" for name, value in speed.items()))
        self._speed = speed
        self._track("inference", self._steps, speed)

    def flush(self) -> None:
        """Sync the records before a checkpoint. After a power cut, the records must reach as far as it does."""
        self._write_steps(wait=True)
        with self._watch.phase("checkpoint"):
            for path, file in self._files.items():
                with naming(path):
                    os.fsync(file.fileno())

    def state_dict(self) -> dict[str, Any]:
        scores = {"metrics": self._metrics, "signatures": self._signatures, "digests": self._digests}
        return {"steps": self._steps, "skipped": dict(self._skipped), **scores}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._steps, self._skipped = saved["steps"], Counter(saved["skipped"])
        self._metrics, self._signatures, self._digests = saved["metrics"], saved["signatures"], saved["digests"]

    def close(self, *, finished: bool) -> Result:
        """Write what is left, and return this recorder's entries of the result."""
        self._watch.end_lap()
        self._write_steps(wait=True)
        logger = vars(self).get("_logger")  # One that was never built is not built to be closed.
        if logger is not None:
            logger.close(finished)
        while self._files:
            with suppress(OSError):  # A full disk has been reported by the write that it stopped.
                self._files.popitem()[1].close()
        for what, count in self._skipped.items():
            log.warning(f"Over all epochs, training skipped {count:,} {what}.")
        task = self._parts.task
        parts = {"dataset": self._parts.dataset, "sampler": self._parts.sampler, "model": task.model, "loss": task.loss}
        parts["optimizer"] = self._parts.optimizers[0]
        backends = {name: PairMembers(part).backend_used for name, part in parts.items()}
        return {
            "steps": self._steps,
            "metrics": self._metrics,
            "headline_metrics": self._headline_metrics,
            "monitor": f"val/{task.monitor.metric}",
            "maximizes": task.monitor.maximize,
            "signatures": self._signatures,
            "inference": self._speed,
            "evaluation_digests": self._digests,
            "skipped": dict(self._skipped),
            "samples_per_s": self._timed_samples / self._timed_s if self._timed_s else None,
            "loss_share": self._loss_s / self._around_loss_s if self._loss_s else None,
            "rss_mb_by_second": self._trace.samples,
            "backends": {name: backend for name, backend in backends.items() if backend},
        }

    def _headline(self, split: str, scores: Evaluation) -> str:
        return "  ".join(f"{split}/{name} {scores.values[name]:.4g}" for name in self._headline_metrics)

    def _append(self, path: Path, record: Mapping[str, Any]) -> None:
        if path not in self._files:
            self._files[path] = path.open("ab")
        with naming(path):
            self._files[path].write(to_json(record).encode() + b"\n")
            self._files[path].flush()
