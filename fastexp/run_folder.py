"""The files of a run. The engine writes them, and reports read them."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock, Timeout
from omegaconf import OmegaConf
from yaml import YAMLError

from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format, read_json, write_json

FORMAT = 1
RESULT_FILE = "result.json"
CONFIG_HEADER = "# To run this again: python -m fastexp.train --config-dir FOLDER --config-name run\n"

CONFIG_SECTIONS = ("dataset", "trainer", "check", "compare")
RESULT_KEYS = {"command", "status", "error", "steps", "metrics", "data", "checks", "overrides", "hardware"}
OUTCOME_KEYS = ("metrics", "headline_metrics", "monitor", "best_step", "weights_sha256", "data", "prepare")
STEP_KEYS = {"loss", "grad_norm", "batch", "time_s"}
STEP_PHASES = ("data", "forward", "backward", "optimizer", "check")

LAST_WORKER_S = 30

Status = Literal["running", "finished", "failed", "killed", "interrupted"]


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

    def checkpoint_file(self, which: Literal["best", "last"]) -> Path:
        return self.path / "checkpoints" / f"{which}.pt"

    def kept_checkpoint_file(self, step: int | str) -> Path:
        """One of the best few, which are to be averaged."""
        return self.path / "checkpoints" / f"step-{step}.pt"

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

    def start_result(self, **entries: Any) -> None:
        """Every result has these keys, however early the run ends."""
        measured = ("samples_per_s", "peak_rss_mb", "peak_device_mb", "prepare")
        unknown = dict.fromkeys((*measured, "weights_sha256", "data", "checks", "numerics", "resumed_from"))
        nothing_yet: dict[str, Any] = {
            "error": None,
            "steps": 0,
            "metrics": {},
            "tuned": {},
            "skipped": {},
            "time_s": {},
            **unknown,
            "backends": {},
        }
        write_json(self.result_file, {"format": FORMAT, "status": "running", **nothing_yet, **entries})

    def read_result(self) -> dict[str, Any]:
        result = read_json(self.result_file)
        check_format(self.result_file, result.get("format"), FORMAT)
        if missing := RESULT_KEYS - result.keys():
            raise InputError(f"{self.result_file} is damaged: it has no {min(missing)!r}.")
        return result

    def update_result(self, **entries: Any) -> None:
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

    def rewind(self, step: int) -> None:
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
