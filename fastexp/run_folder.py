"""The files of a run. The engine writes them, and reports read them."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, cast

from filelock import BaseFileLock, FileLock, Timeout
from omegaconf import OmegaConf
from yaml import YAMLError

from fastexp.protocols import Prepared
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format, read_json, write_json

FORMAT = 1
RESULT_FILE = "result.json"
CONFIG_HEADER = "# To run this again: python -m fastexp.train --config-dir FOLDER --config-name run\n"

CONFIG_SECTIONS = ("dataset", "trainer", "check", "compare")
RESULT_KEYS = {"command", "status", "error", "steps", "metrics", "data", "checks", "overrides", "hardware"}
OUTCOME_KEYS = ("metrics", "headline_metrics", "monitor", "best_step", "weights_sha256", "data", "prepare")
DATA_KEYS = ("fingerprint", "inputs", "store", "splits", "synthetic", "notes", "facts")
STEP_KEYS = {"loss", "grad_norm", "batch", "time_s"}
STEP_PHASES = ("data", "forward", "backward", "optimizer", "check")

LAST_WORKER_S = 30

Status = Literal["running", "finished", "failed", "killed", "interrupted"]


class Result(TypedDict, total=False):
    """The content of result.json, by the `RunFolder` method that sets it. docs/runs.md explains each key."""

    # mark_created. It also sets the later keys that every result has to None, or to nothing yet.
    format: int
    command: str
    overrides: list[str]
    command_line: list[str]
    launch: str | None
    in_sweep: bool
    versions: dict[str, str]
    git_commit: str | None
    hardware: dict[str, Any]
    # mark_prepared
    prepare: dict[str, Any] | None
    data: dict[str, Any] | None
    # mark_resumed
    resumed_from: list[int] | None
    # mark_training
    started: float
    device: str
    numerics: dict[str, Any] | None
    n_parameters: int
    # mark_trained, or mark_mismatch
    weights_sha256: str | None
    checks: dict[str, Any] | None
    # mark_measured
    steps: int
    metrics: dict[str, Any]
    headline_metrics: list[str]
    monitor: str
    signatures: dict[str, str]
    evaluation_digests: dict[str, str]
    best_step: int | None
    tuned: dict[str, Any]
    skipped: dict[str, int]
    backends: dict[str, str]
    time_s: dict[str, float]
    samples_per_s: float | None
    loss_share: float | None
    peak_rss_mb: float | None
    peak_device_mb: float | None
    rss_mb_by_second: list[Any]
    ended: float
    # add_warnings
    warnings: list[str]
    # end
    status: Status
    error: str | None


def carried_over(before: Result) -> Result:
    """What the result of a job that resumes starts with. The outcome so far stands until training begins again."""
    outcome = cast(Result, {key: value for key, value in before.items() if key in OUTCOME_KEYS})
    return outcome | {"command": "train", "resumed_from": before.get("resumed_from") or []}


def is_resuming(result: Result) -> bool:
    return result.get("resumed_from") is not None


def n_resumes(result: Result) -> int:
    return len(result.get("resumed_from") or [])


def has_trained(result: Result) -> bool:
    """Whether the latest job in this folder has come as far as training."""
    return "started" in result


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "run.yaml"

    @property
    def result_file(self) -> Path:
        return self.path / RESULT_FILE

    @property
    def steps_file(self) -> Path:
        return self.path / "steps.jsonl"

    @property
    def validation_file(self) -> Path:
        return self.path / "validation.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def mismatch_file(self) -> Path:
        return self.path / "mismatch.pt"

    @property
    def trace_file(self) -> Path:
        return self.path / "trace.json"

    def checkpoint_file(self, which: Literal["best", "last"]) -> Path:
        return self.path / "checkpoints" / f"{which}.pt"

    def kept_checkpoint_file(self, step: int) -> Path:
        """One of the best few, which are to be averaged."""
        return self.path / "checkpoints" / f"step-{step}.pt"

    def remove_kept_checkpoints(self, *, but: Iterable[int]) -> None:
        for outdone in {*self.path.glob("checkpoints/step-*.pt")} - {*map(self.kept_checkpoint_file, but)}:
            outdone.unlink()

    @property
    def files(self) -> list[Path]:
        """Those of its own that exist."""
        records = [self.config_file, self.result_file, self.steps_file, self.validation_file, self.log_file]
        return [
            file for file in (*records, self.checkpoint_file("best"), self.checkpoint_file("last")) if file.exists()
        ]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For the command that runs the job. The system frees the lock however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._lock("command")
        try:
            lock.acquire(blocking=False)
            with self._lock("worker").acquire(LAST_WORKER_S):  # It outlives a killed command by a moment.
                pass
        except Timeout:
            lock.release()
            raise InputError(f"The run in {self.path} is still alive. Wait for it, or stop it first.") from None
        try:
            yield
        finally:
            lock.release()

    def in_use(self) -> AbstractContextManager[Any]:
        """For the process that writes the steps and checkpoints."""
        return self._lock("worker")

    def _lock(self, name: str) -> BaseFileLock:
        return FileLock(self.path / ".locks" / name)

    def write_config(self, config: dict[str, Any]) -> None:
        with atomic_write(self.config_file) as file:
            file.write((CONFIG_HEADER + OmegaConf.to_yaml({"defaults": ["base", "_self_"], **config})).encode())

    def read_config(self) -> dict[str, Any]:
        """With every `${impl}` resolved."""
        try:
            config = OmegaConf.to_container(OmegaConf.load(self.config_file), resolve=True)
        except (YAMLError, ValueError) as error:
            raise InputError(f"{self.config_file} is damaged: {error}") from error
        if not isinstance(config, dict) or not all(isinstance(config.get(key), dict) for key in CONFIG_SECTIONS):
            raise InputError(f"{self.config_file} is damaged: it is not a whole config.")
        return {str(key): value for key, value in config.items() if key != "defaults"}

    def read_result(self) -> Result:
        result = read_json(self.result_file)
        check_format(self.result_file, result.get("format"), FORMAT)
        if missing := RESULT_KEYS - result.keys():
            raise InputError(f"{self.result_file} is damaged: it has no {min(missing)!r}.")
        return cast(Result, result)

    def mark_created(self, **entries: Unpack[Result]) -> None:
        """Every result has these keys, however early the run ends."""
        measured = ("samples_per_s", "peak_rss_mb", "peak_device_mb", "prepare")
        unknown = dict.fromkeys((*measured, "error", "weights_sha256", "data", "checks", "numerics", "resumed_from"))
        empty: dict[str, Any] = {key: {} for key in ("metrics", "tuned", "skipped", "time_s", "backends")}
        write_json(self.result_file, {"format": FORMAT, "status": "running", "steps": 0, **unknown, **empty, **entries})

    def mark_prepared(self, prepared: Prepared) -> None:
        cost = {"time_s": prepared.time_s, "peak_rss_mb": prepared.peak_rss_mb, "cached": prepared.cached}
        self._update(prepare=cost, data={key: getattr(prepared, key) for key in DATA_KEYS})

    def mark_resumed(self, step: int) -> None:
        self._rewind(step)
        self._update(resumed_from=[*(self.read_result()["resumed_from"] or []), step], metrics={}, weights_sha256=None)

    def mark_training(self, started: float, device: str, numerics: dict[str, Any], n_parameters: int) -> None:
        self._update(started=started, device=device, numerics=numerics, n_parameters=n_parameters)

    def mark_trained(self, weights_sha256: str) -> None:
        self._update(weights_sha256=weights_sha256)

    def mark_mismatch(self, checks: dict[str, Any]) -> None:
        self._update(checks=checks)

    def mark_measured(self, measurements: Result) -> None:
        """The checks of a rank that has found a mismatch stay."""
        self._update(**measurements | {"checks": self.read_result()["checks"] or measurements["checks"]})

    def add_warnings(self, warnings: list[str]) -> None:
        if warnings:
            self._update(warnings=list(dict.fromkeys([*self.read_result().get("warnings", []), *warnings])))

    def _update(self, **entries: Unpack[Result]) -> None:
        with self._lock("result"):
            write_json(self.result_file, self.read_result() | entries)

    def end(self, status: Status, error: str | None = None) -> bool:
        """The first process to say how a run ended knows best. Returns whether this one was."""
        with self._lock("result"):
            if (result := self.read_result())["status"] != "running":
                return False
            n_steps = self.steps_file.read_bytes().count(b"\n") if self.steps_file.exists() else 0
            write_json(self.result_file, result | {"status": status, "error": error, "steps": n_steps})
            return True

    def _rewind(self, step: int) -> None:
        """Forget what came after that step's checkpoint, which is saved before that step's validation."""
        steps, validations = (file.read_bytes().split(b"\n")[:-1] if file.exists() else [] for file in self._records)
        if len(steps) < step:
            raise InputError(f"{self.steps_file} has only {len(steps):,} of the {step:,} steps before the checkpoint.")
        kept = (
            steps[:step],
            list(takewhile(lambda line: line[:1] == b"{" and json.loads(line)["step"] < step, validations)),
        )
        for file, lines in zip(self._records, kept, strict=True):
            if file.exists():
                os.truncate(file, sum(len(line) + 1 for line in lines))
        for stale in (self.mismatch_file, *self.path.glob("checkpoints/.*.partial")):
            stale.unlink(missing_ok=True)

    @property
    def _records(self) -> tuple[Path, Path]:
        return self.steps_file, self.validation_file

    def read_steps(self) -> list[dict[str, Any]]:
        """A last line that a kill cut short is left out."""
        if not self.steps_file.exists():
            return []
        steps = []
        for number, line in enumerate(self.steps_file.read_bytes().split(b"\n")[:-1], 1):
            try:
                steps.append(json.loads(line))
            except ValueError as error:
                raise InputError(f"{self.steps_file}, line {number} is damaged: {error}.") from error
            if not isinstance(steps[-1], dict) or STEP_KEYS - steps[-1].keys():
                raise InputError(f"{self.steps_file}, line {number} is damaged: it is not a whole step.")
        return steps
