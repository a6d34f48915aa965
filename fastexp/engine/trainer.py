"""The one training loop, and the state that it saves and resumes from."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.build import Parts
from fastexp.engine.callbacks import Callbacks
from fastexp.engine.checked import Checks
from fastexp.engine.data import BatchReader, Feed, GlobalBatch, Position, global_batches
from fastexp.engine.device import Device
from fastexp.engine.distributed import Ranks
from fastexp.engine.evaluation import Evaluation, Evaluator
from fastexp.engine.frozen import rebuildable, with_frozen, without_frozen
from fastexp.engine.recorder import Recorder
from fastexp.engine.sharded_step import ShardedStepper
from fastexp.engine.sharding import load_weights
from fastexp.engine.step import LossScale, Stepper
from fastexp.engine.stopwatch import Stopwatch
from fastexp.engine.streams import StreamReader
from fastexp.engine.twin import CheckedShardedStepper, Twin, check_evaluation
from fastexp.parity.sides import own_attributes, set_plain_state
from fastexp.protocols import DatasetMembers, Stream, TaskMembers
from fastexp.runs.folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.signals import interruption
from fastexp.support.terminal import NOTICE, log, progress

Validations = Mapping[int, Mapping[str, float]]
CHECKED_BATCHES = 2
"""Of a split, on each rank."""


class Trainer:
    """Every rank has one, and makes the same calls. Only the first rank scores, and writes to the run's folder."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        parts: Parts,
        device: Device,
        ranks: Ranks,
        checks: Checks | None,
        watch: Stopwatch,
        twin: Twin | None = None,
    ) -> None:
        # The `checks` of a sharded run are on its unsharded `twin`.
        self.folder, self.config, self.parts, self.task = folder, config, parts, parts.task
        self.device, self.ranks, self.checks, self.watch = device, ranks, checks, watch
        self.model = self.task.get_submodule("model")
        self.twin, own_checks = twin, None if twin else checks
        stepper = CheckedShardedStepper if twin else ShardedStepper if parts.sharding else Stepper
        self.take_step = stepper(config, parts, device, ranks, own_checks, watch, self._vote)
        if twin and isinstance(self.take_step, CheckedShardedStepper):
            self.take_step.attach(twin)
        n_batches = config.trainer.eval_batches
        self.evaluator = Evaluator(parts.task, parts.dataset, device, ranks, own_checks, n_batches, parts.sharding)
        self._sharded_over = ranks if parts.sharding else None
        self.recorder = Recorder(folder, config, parts, watch, writes=ranks.is_first)
        facts = {"model": self.model, "task": self.task, "optimizers": parts.optimizers, "folder": folder.path}
        self.callbacks = Callbacks(config.callbacks, facts | {"rank": ranks.rank, "total_steps": parts.total_steps})
        self.stream = None
        if isinstance(parts.train, Stream):
            partition, workers = self.take_step.partition, config.trainer.workers
            self.stream = StreamReader(parts.train, config.seed, parts.sampler, partition, workers, ranks)

        self.position = Position()
        self.best: list[tuple[float, int]] = []
        """The score and step of the best validations, from the very best. A tie goes to the later step."""
        self.n_stale = 0
        """The validations since the monitored metric last improved."""
        self.has_stopped_early = self._has_varied = False
        self._bookmark: Callable[[], dict[str, Any] | None] = lambda: None
        self._frozen: dict[str, str] | None = None
        self.tuned: dict[str, Any] = {}
        self._is_validated, self._is_validating, self._is_loadable = True, False, False
        self._saved_at = time.monotonic()

    def train(self) -> None:
        """Train up to the configured limit."""
        if self._is_validating:  # The run was resumed from the checkpoint that precedes a validation.
            self.validate()
        if not self.has_stopped_early:
            self.fit(self.planned_batches(), self.parts.total_steps - self.position.step)
        if not self._is_validated:
            self.validate()
        if self.has_stopped_early:
            log.info(f"Stopping early, since the last {self.n_stale} validation(s) brought no improvement")
        self.callbacks.send("on_end")

    def batches(self) -> Iterator[GlobalBatch]:
        first = self.config.trainer.overfit_batches
        if self.stream:
            return self.stream.batches(self.position, self._bookmark(), first)
        return global_batches(self.parts.sampler, len(self.parts.train), self.config.seed, self.position, first)

    def planned_batches(self) -> Iterator[GlobalBatch]:
        epochs, steps = self.config.trainer.epoch_limit, self.config.trainer.max_steps
        if epochs is not None and self.position.epoch >= epochs:
            return
        for batch in islice(self.batches(), None if steps is None else steps - self.position.step):
            yield batch
            if batch.position_after.epoch == epochs:
                return

    @contextmanager
    def feeding(self, batches: Iterable[GlobalBatch]) -> Iterator[Feed]:
        """Yield the batches' data, on the device. Loader workers end with the block."""
        if self.stream:
            items = ((batch, batch.streamed.micro_batches) for batch in batches if batch.streamed)
        else:
            reader = BatchReader(self.parts.train, self.config.seed, self.take_step.partition)
            items = reader.read(batches, self.config.trainer.workers)
        with closing(items):
            yield Feed(items, self.task.counts, self.device, early=bool(self.stream and self.stream.needs_all_ranks))

    def fit(
        self, batches: Iterable[GlobalBatch], n_steps: int, *, saves: bool = True, replays: Validations | None = None
    ) -> None:
        """Take a step for each batch, of which there are about `n_steps`. Ctrl-C waits for the end of its step.

        A job that repeats a run neither `saves` nor validates, but `replays` that run's validations.
        """
        with (
            interruption.deferred(saves),
            self._profiling() as after_step,
            self.feeding(batches) as feed,
            progress("Training", n_steps) as advance,
        ):
            for batch in self.watch.iterate("data", feed):
                values = self.take_step(batch, feed.prefetch)
                self.position = batch.whole.position_after
                if batch.whole.streamed:
                    self._bookmark = batch.whole.streamed.bookmark
                self.recorder.step(batch.whole, values)
                if self.config.callbacks:
                    self.callbacks.send("on_step", batch.whole.step, values)
                advance(1, f"epoch {batch.whole.epoch + 1}  loss {values['loss']:.4g}")
                if after_step:
                    after_step()
                if saves:
                    self._validate_or_save(batch.whole)
                    if self.has_stopped_early:
                        break
                elif replays and batch.whole.step in replays:
                    self._announce(replays[batch.whole.step])

    def _profiling(self) -> AbstractContextManager[Callable[[], None] | None]:
        if not (self.config.trainer.profile_steps and self.ranks.is_first):
            return nullcontext()
        from fastexp.profiling.own_run import profiling

        return profiling(self.folder.trace_file, self.config.trainer.profile_steps)

    def _validate_or_save(self, batch: GlobalBatch) -> None:
        settings, self._is_validated = self.config.trainer, False
        if not self._is_loadable:  # Only now, since an optimizer's state comes with its first step.
            checkpoints.check_loadable("the task's state_dict", self.task.state_dict())
            for optimizer in self.parts.optimizers:
                checkpoints.check_loadable("the optimizer's state_dict", optimizer.state_dict())
            checkpoints.check_loadable("the scheduler's state_dict", self.take_step.schedule.state_dict())
            checkpoints.check_loadable("the state_dict of callbacks", self.callbacks.state_dict())
            self._is_loadable = True
        votes = self.take_step.votes()
        validates = batch.step % settings.validate_every == 0 if settings.validate_every else batch.ends_epoch
        if validates:
            self.validate()
        elif any(votes.values()) or (settings.checkpoint_every and batch.step % settings.checkpoint_every == 0):
            self.save()
        if votes["stop"]:
            raise KeyboardInterrupt

    def _vote(self) -> dict[str, bool]:
        minutes = self.config.trainer.checkpoint_minutes or math.inf
        return {"stop": interruption.requested, "save": time.monotonic() - self._saved_at > 60 * minutes}

    def validate(self) -> None:
        """Score the validation split, and keep the weights if they are the best so far or among those to average."""
        self._is_validating = True
        self.save()  # First, so that a failing validation loses no training.
        with self.take_step.average.in_place() if self.take_step.average else nullcontext():
            scores = self._evaluate("val")
            for file in self.ranks.from_first(scores and self._rank(scores)):
                self._save_weights(file)
        self._announce(self.ranks.from_first(scores and scores.values))
        if patience := self.config.trainer.patience:
            has_steps_left = self.position.step < self.parts.total_steps
            self.has_stopped_early = self.ranks.from_first(self.n_stale) >= patience and has_steps_left
        self._is_validated, self._is_validating = True, False

    def _rank(self, scores: Evaluation) -> list[Path]:
        """Enter the scores in the ranking, and return the checkpoints that the weights are to become."""
        step, n_kept = self.position.step, self.config.trainer.average_best
        entry = self._merit(scores), step
        if self.best and not self._has_varied:
            self._has_varied = entry[0] != self.best[0][0]
            if not self._has_varied:
                self._refuse_blind_monitor(scores)
        self.n_stale = 0 if not self.best or entry[0] > self.best[0][0] else self.n_stale + 1
        self.best = sorted({*self.best, entry}, reverse=True)[:n_kept]
        self.recorder.validation(step, scores, is_best=entry == self.best[0])
        files = [self.folder.checkpoint_file("best")] if entry == self.best[0] else []
        return [*files, self.folder.kept_checkpoint_file(step)] if n_kept > 1 and entry in self.best else files

    def _refuse_blind_monitor(self, scores: Evaluation) -> None:
        """Stop if the metric has never changed, and cannot. One that is at its floor or its ceiling still can."""
        metric, is_blind = self.task.monitor.metric, TaskMembers(self.task).is_monitor_blind
        if self.config.trainer.eval_batches or not (math.isnan(scores.values[metric]) or (is_blind and is_blind())):
            return
        before = {} if self.parts.sharding else checkpoints.load(self.folder.checkpoint_file("best"))["weights"]
        if self.parts.sharding or any(
            not w.cpu().equal(before[name]) for name, w in self.task.named_parameters() if name in before
        ):
            raise InputError(
                f"val/{metric} has been {scores.values[metric]:.4g} at every validation, though the weights change, so "
                "it cannot pick the best checkpoint. Monitor another metric, or validate on data for which this one is "
                f"defined. The weights so far are in {self.folder.checkpoint_file('last')}."
            )

    def _announce(self, metrics: Mapping[str, float]) -> None:
        self.take_step.schedule.observe(metrics[self.task.monitor.metric])
        self.callbacks.send("on_validation", self.position.step, metrics)

    def finish(self, *, has_test: bool) -> None:
        """Average the best checkpoints, tune the task's keys on validation, test, and time. It is safe to repeat."""
        best, members = self.ranks.from_first(self.best), TaskMembers(self.task)
        if len(best) < (wanted := self.config.trainer.average_best):
            log.warning(
                f"trainer.average_best is {wanted}, but {len(best)} were validated. Lower trainer.validate_every."
            )
        if len(best) > 1:
            merit = self._average(best)
        elif has_test or members.tune:
            merit = best[0][0]
            self._load_weights([self.folder.checkpoint_file("best")])
        if members.tune:
            self._tune(members.tune, merit)
        if has_test and (scores := self._evaluate("test")):
            self.recorder.keep("The best checkpoint", "test", scores)
        if members.time_inference and (self.ranks.is_first or self.parts.sharding):
            with self.watch.phase("test" if has_test else "validation"):
                self.recorder.keep_speed(self.evaluator.time("test" if has_test else "val"))

    def _average(self, best: list[tuple[float, int]]) -> float:
        """Make the mean of the kept checkpoints the best one, unless it validates worse. Returns its merit."""
        files = [self.folder.kept_checkpoint_file(step) for _, step in best]
        self._load_weights(files)
        what, scores = f"The mean of the {len(files)} best checkpoints", self.ranks.from_first(self._evaluate("val"))
        if self._merit(scores) < best[0][0]:
            log.info(f"{what} validates worse than the best one, so it is not used.")
            self._load_weights(files[:1])
            what, scores = f"Step {best[0][1]:,}", self.ranks.from_first(self._evaluate("val"))
        if self.ranks.is_first:
            self.recorder.keep(what, "val", scores)
        self._save_weights(self.folder.checkpoint_file("best"))
        return self._merit(scores)

    def _tune(self, tune: Callable[..., Any], merit: float) -> None:
        tried: list[Evaluation] = []

        def validate() -> float:
            tried.append(self.ranks.from_first(self._evaluate("val")))
            return self._merit(tried[-1])

        self.tuned = dict(tune(validate, merit) or {})
        if self.tuned and self.ranks.is_first:
            what = f"Tuned on validation, {', '.join(f'task.{key}={value}' for key, value in self.tuned.items())}"
            if better := [scores for scores in tried if self._merit(scores) > merit]:
                self.recorder.keep(what, "val", max(better, key=self._merit))
            else:
                log.info(what)
        if self.tuned:
            self._save_weights(self.folder.checkpoint_file("best"))

    def _evaluate(self, split: str) -> Evaluation | None:
        with interruption.deferred(False), self.watch.phase("validation" if split == "val" else split):
            if self.twin:
                self.check_evaluation(split)
            return self.evaluator.score(split)

    def check_evaluation(self, split: str) -> None:
        """Let the checks see the first batches of a split, and score nothing."""
        n_batches = CHECKED_BATCHES * self.ranks.count
        if self.twin:
            check_evaluation(self.twin, self.parts, self.evaluator, split, n_batches)
        else:
            self.evaluator.inferred(split, n_batches)

    def _merit(self, scores: Evaluation) -> float:
        """Return the monitored metric, signed so that higher is better."""
        metric, maximize = self.task.monitor
        if math.isnan(value := scores.values[metric]):
            return -math.inf
        return value if maximize else -value

    def weights_dict(self) -> dict[str, Any]:
        """Return what prediction needs. Every checkpoint holds it."""
        config = {"model": self.config.model, "task": self.config.task | self.tuned, "seed": self.config.seed}
        if DatasetMembers(self.parts.dataset).open_input:
            config["dataset"] = self.config.dataset
        saved = {**self.position._asdict(), "config": config, "head": self.parts.head, "info": self.parts.dataset.info}
        if self._frozen is None:
            is_wanted = self.ranks.is_first and not (self.config.trainer.save_frozen or self.parts.sharding)
            self._frozen = rebuildable(self.model, saved) if is_wanted else {}
        return saved | without_frozen(self.task.state_dict(), self._frozen)

    def state_dict(self) -> dict[str, Any]:
        """Return all that a run needs to go on. No generator is among it: all are seeded by the position."""
        average, ranking = self.take_step.average, {"best": self.best, "n_stale": self.n_stale}
        return {
            **self.weights_dict(),
            "average": average and average.state_dict(),
            "schedule": self.take_step.schedule.state_dict(),
            "by_rank": self.ranks.gather({"callbacks": self.callbacks.state_dict(), "stream": self._bookmark()}),
            "optimizers": [optimizer.state_dict() for optimizer in self.parts.optimizers],
            **({"table_states": self.parts.sharding.table_states()} if self.parts.sharding else {}),
            "loss_scale": self.take_step.loss_scale and asdict(self.take_step.loss_scale),
            "attributes": self.ranks.gather(own_attributes(self.task)),
            "checks": self.checks and self.checks.summary(),
            "total_steps": self.parts.total_steps,
            "fingerprint": self.parts.prepared.fingerprint,
            "validates": self._is_validating,
            "recorder": {**self.recorder.state_dict(), **ranking, "has_varied": self._has_varied},
        }

    def load_state_dict(self, saved: dict[str, Any], *, with_records: bool = True) -> None:
        # Without `with_records`, the state is another run's, whose steps and checks do not count for this one.
        self.position = Position(*(saved[field] for field in Position._fields))
        if self.parts.sharding:
            load_weights(self.task, saved["weights"])
            self.parts.sharding.load_states(saved)
        else:
            self.task.load_state_dict(with_frozen(saved, self.model, "The checkpoint")["weights"])
        for optimizer, state in zip(self.parts.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.take_step.schedule.load_state_dict(saved["schedule"])
        if self.take_step.average:
            self.take_step.average.load_state_dict(saved["average"])
        own = saved["by_rank"][self.ranks.rank % len(saved["by_rank"])]
        self.callbacks.load_state_dict(own.get("callbacks", {}))
        self._bookmark = lambda: own.get("stream")
        if saved["loss_scale"]:
            self.take_step.loss_scale = LossScale(**saved["loss_scale"])
        by_rank = saved["attributes"]
        for name, module in self.task.named_modules():
            set_plain_state(module, by_rank[self.ranks.rank % len(by_rank)].get(name, {}))
        if self.checks:
            self.checks.catch_up(self.position.step, saved["checks"] if with_records else None)
        if with_records:
            self.recorder.load_state_dict(saved["recorder"])
            self.best, self.n_stale = saved["recorder"]["best"], saved["recorder"]["n_stale"]
            self._has_varied = saved["recorder"]["has_varied"]
            self._is_validated, self._is_validating = False, saved["validates"]

    def save(self) -> None:
        with interruption.deferred():
            self.recorder.flush()
            self._write(self.folder.checkpoint_file("last"), self.state_dict())
            if self.ranks.is_first:  # Only now, since a resumed run goes back to the ranking in this checkpoint.
                self.folder.remove_kept_checkpoints(but=[step for _, step in self.best])
        self._saved_at = time.monotonic()

    def resume(self) -> None:
        """Go back to the last checkpoint, or without one to the start."""
        last, total_steps = self.folder.checkpoint_file("last"), self.parts.total_steps
        saved = self._load_last() if self.ranks.from_first(last.exists()) else {}
        if saved and "recorder" not in saved:
            raise InputError(f"{last} holds too little to resume from. It still serves `predict`.")
        if saved.get("fingerprint") not in (None, self.parts.prepared.fingerprint):
            raise InputError(
                "The data has changed since this run began, so it cannot go on. Restore it, or start anew."
            )
        if (planned := saved.get("total_steps", total_steps)) > total_steps:
            raise InputError(
                f"The run was to take {planned:,} steps. That can be raised, but not cut to {total_steps:,}."
            )
        if planned < total_steps and self.take_step.schedule.needs_length:
            raise InputError(
                f"The scheduler was built for {planned:,} steps, so the run cannot grow. "
                f"Start a new one from its weights, with init_from={last}"
            )
        if saved:
            self.load_state_dict(saved)
        if self.stream:
            self.stream.check_layout(self.position, self._bookmark())
        self.ranks.wait()  # Nothing is changed before every rank has found the checkpoint sound.
        if self.ranks.is_first:
            self.folder.mark_resumed(self.position.step)
        if saved:
            log.log(NOTICE, f"Resuming after step {self.position.step:,}")
        else:
            log.log(NOTICE, "There is no checkpoint yet, so the run starts again")
        if planned < total_steps and self.config.schedule.get("decay") in ("linear", "cosine"):
            log.warning(
                f"The learning rate now follows the schedule for {total_steps:,} steps instead of {planned:,}, "
                "so where it had decayed it jumps back up."
            )

    def _load_last(self) -> dict[str, Any]:
        last = self.folder.checkpoint_file("last")
        try:
            return self.read(last)
        except checkpoints.Damaged as error:
            whole = checkpoints.steps_of_whole(last.parent.glob("*.pt"))
            if not whole:
                raise InputError(
                    f"{error} No other checkpoint is whole. Delete it, and the run starts again."
                ) from error
            latest = max(whole, key=whole.__getitem__)
            raise InputError(
                f"{error} The latest whole checkpoint is {latest.name}, of step {whole[latest]:,}. "
                f"It has the weights but no optimizer state, so start a new run from it with init_from={latest}"
            ) from error

    def _save_weights(self, path: Path) -> None:
        if self.ranks.is_first or self.parts.sharding:
            self._write(path, self.weights_dict())

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        with self.watch.phase("checkpoint"):
            if self.parts.sharding:
                checkpoints.save_sharded(path, content, self.ranks)
            elif self.ranks.is_first:
                checkpoints.save(path, content)

    def read(self, path: Path) -> dict[str, Any]:
        """Return a checkpoint for `load_state_dict`."""
        return checkpoints.load(path, self._sharded_over)

    def _load_weights(self, files: list[Path]) -> None:
        """Take the mean of the checkpoints' weights, and the position of the first."""
        if self.parts.sharding:
            for count, saved in enumerate(map(self.read, files), 1):
                load_weights(self.task, saved["weights"], share=1 / count)
                if count == 1:
                    self.position = Position(*(saved[field] for field in Position._fields))
            return
        if self.ranks.is_first:
            saved = checkpoints.mean_of(with_frozen(checkpoints.load(file), self.model, file) for file in files)
            self.task.load_state_dict(saved["weights"])
            self.position = Position(*(saved[field] for field in Position._fields))
        self.ranks.copy_from_first([*self.task.parameters(), *self.task.buffers()])
