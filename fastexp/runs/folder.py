"""The files of a run, and the record in its result.json. The engine writes them, and reports read them."""

import json
import math
import os
import re
import shutil
from array import array
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, cast, get_args, get_origin

import numpy as np
import yaml
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray
from omegaconf import OmegaConf

from fastexp.protocols import Prepared
from fastexp.runs.upgrade import upgrade_config
from fastexp.support.config_keys import resolved, with_links
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format, read_json, write_json
from fastexp.support.secrets import masked
from fastexp.support.sources import Sources

# The record in a run's result.json. `RunFolder` reads it, and changes it.

RESULT_KEYS = {"command", "status", "error", "steps", "metrics", "data", "checks", "overrides", "hardware"}
OUTCOME_KEYS = ("metrics", "headline_metrics", "monitor", "maximizes", "best_step", "weights_sha256", "data", "prepare")
LASTING_KEYS = ("earlier_code", "init_from_digest", "files_read")

Status = Literal["running", "finished", "failed", "killed", "interrupted", "damaged", "missing"]
"""The last two are never written. A report gives them to a job that it cannot read."""


class Result(TypedDict, total=False):
    """The content of result.json, by the `RunFolder` method that sets it. docs/runs.md explains each key."""

    # mark_created. It also sets the later keys that every result has to None, or to nothing yet.
    format: int
    command: str
    overrides: list[str]
    command_line: list[str]
    launch: str | None
    job_number: int | None
    in_sweep: bool
    versions: dict[str, str]
    git_commit: str | None
    hardware: dict[str, Any]
    earlier_code: list[dict[str, Any]]
    rerun_of: str
    # mark_loaded, and `record` for the others
    sources: Sources
    libraries: dict[str, str]
    files_read: dict[str, str]
    init_from_digest: str
    items_digest: str | None
    checked_against: str
    reproduced: bool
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
    sampler_equal_in_distribution: bool
    # record
    weights_sha256: str | None
    checks: dict[str, Any] | None
    # mark_measured
    steps: int
    metrics: dict[str, Any]
    headline_metrics: list[str]
    monitor: str
    maximizes: bool
    stopped_early: bool
    signatures: dict[str, str]
    inference: dict[str, float]
    evaluation_digests: dict[str, str]
    best_step: int | None
    tuned: dict[str, Any]
    skipped: dict[str, int]
    backends: dict[str, str]
    time_s: dict[str, float]
    samples_per_s: float | None
    loss_share: float | None
    peak_rss_mb: float | None
    peak_rss_mb_by_rank: list[float]
    libraries_mb: float
    peak_device_mb: float | None
    other_load: float | None
    rss_mb_by_second: list[Any]
    ended: float
    # add_warnings
    warnings: list[str]
    # end
    status: Status
    error: str | None


def carried_over(before: Result) -> Result:
    """Return what the result of a job that resumes starts with."""
    # The outcome so far stands until training begins again.
    outcome = cast(Result, {key: value for key, value in before.items() if key in (*OUTCOME_KEYS, *LASTING_KEYS)})
    return outcome | {"command": "train", "resumed_from": before.get("resumed_from") or []}


def is_resuming(result: Result) -> bool:
    return result.get("resumed_from") is not None


def n_resumes(result: Result) -> int:
    return len(result.get("resumed_from") or [])


def has_trained(result: Result) -> bool:
    """Return whether the latest job in this folder has come as far as training."""
    return "started" in result


def merit(result: Result) -> float:
    """Return the monitored validation metric, signed so that higher is better. A run that has none is the worst."""
    value = result["metrics"].get(result.get("monitor", "")) if result["status"] == "finished" else None
    if value is None:
        return -math.inf
    return float(value if result.get("maximizes") else -value)


def is_same_data(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether the `data` of two results is the same."""
    return has_same_files(first, second) and first["fingerprint"] == second["fingerprint"]


def has_same_files(first: dict[str, Any], second: dict[str, Any]) -> bool:
    files = first.get("files") or {}
    return all(files.get(key, digest) == digest for key, digest in (second.get("files") or {}).items())


def has_right_type(key: str, value: object) -> bool:
    annotation = Result.__annotations__.get(key, object)
    if annotation is Status:
        return value in get_args(Status)
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return isinstance(
        value, tuple(int | float if option is float else get_origin(option) or option for option in options)
    )


# The files of a run. The engine writes them, and reports read them.

FORMAT = 1
RESULT_FILE = "result.json"
CONFIG_HEADER = "# To run this again: python -m fastexp.train --config-dir FOLDER --config-name run\n"

SUPERSEDED = "superseded"
CONFIG_SECTIONS: dict[str, set[str]] = {
    "dataset": set(),
    "model": set(),
    "trainer": {"precision", "tf32", "ranks", "deterministic", "isolate"},
    "check": {"every", "rtol", "atol", "settles"},
    "compare": {"settle", "budget_s"},
}
"""What reports need of a config."""
DATA_KEYS = ("fingerprint", "inputs", "store", "splits", "synthetic", "notes", "facts")
STEP_PHASES = ("data", "forward", "backward", "optimizer", "check")

LAST_WORKER_S = 30


class Curves(NamedTuple):
    """The columns of steps.jsonl that reports need, in a small fraction of the memory of its records."""

    loss: NDArray[np.float64]
    grad_norm: NDArray[np.float64]
    samples: NDArray[np.float64]
    batch: NDArray[np.uint64]
    time_s: NDArray[np.float64]
    """(steps, STEP_PHASES)"""
    compiled: NDArray[np.bool_]
    """Whether torch.compile was at work in the step."""

    @classmethod
    def of(cls, steps: Iterable[dict[str, Any]]) -> "Curves":
        numbers, batches, compiled = array("d"), array("Q"), array("B")
        for step in steps:
            values, times = (step["loss"], step["grad_norm"], step.get("samples", 0)), step["time_s"]
            numbers.extend([math.nan if value is None else value for value in values])
            numbers.extend([times.get(phase, 0.0) for phase in STEP_PHASES])
            compiled.append("compiled" in step)
            batches.append(int(step["batch"], 16))
        table = np.array(numbers).reshape(-1, 3 + len(STEP_PHASES))
        return cls(table[:, 0], table[:, 1], table[:, 2], np.array(batches), table[:, 3:], np.array(compiled, bool))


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
    def race_file(self) -> Path:
        return self.path / "race.json"

    @property
    def trace_file(self) -> Path:
        return self.path / "trace.json"

    def checkpoint_file(self, which: Literal["best", "last"]) -> Path:
        return self.path / "checkpoints" / f"{which}.pt"

    def kept_checkpoint_file(self, step: int) -> Path:
        """Return the path of one of the best few, which are to be averaged."""
        return self.path / "checkpoints" / f"step-{step}.pt"

    def remove_kept_checkpoints(self, *, but: Iterable[int]) -> None:
        for outdone in {*self.path.glob("checkpoints/step-*.pt")} - {*map(self.kept_checkpoint_file, but)}:
            remove_with_shards(outdone)

    @property
    def files(self) -> list[Path]:
        """Those of its own that exist."""
        records = [self.config_file, self.result_file, self.steps_file, self.validation_file, self.log_file]
        return [
            file for file in (*records, self.checkpoint_file("best"), self.checkpoint_file("last")) if file.exists()
        ]

    def files_in_the_way(self) -> list[Path]:
        """Return the files that a new run would replace or delete, but for the records of one that took no step."""
        records = [self.config_file, self.result_file, self.log_file, self.mismatch_file]
        with suppress(InputError, OSError):
            self.read_result()
            records = []
        traces = self.steps_file, self.validation_file, self.trace_file, self.race_file
        checkpoints = (
            self.checkpoint_file("best"),
            self.checkpoint_file("last"),
            *self.path.glob("checkpoints/step-*.pt"),
        )
        return [file for file in (*records, *traces, *checkpoints) if file.is_file()]

    @property
    def was_claimed(self) -> bool:
        """Whether fastexp has ever worked in the folder."""
        return (self.path / ".locks").is_dir()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for the command that runs the job. The system frees the lock however that ends."""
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
        """Lock the folder for the process that writes the steps and checkpoints."""
        return self._lock("worker")

    def _lock(self, name: str) -> BaseFileLock:
        return FileLock(self.path / ".locks" / name)

    def write_config(self, config: dict[str, Any]) -> None:
        with atomic_write(self.config_file) as file:
            file.write((CONFIG_HEADER + OmegaConf.to_yaml({"defaults": ["base", "_self_"], **config})).encode())

    def read_config(self) -> dict[str, Any]:
        """Return the config with every `${impl}` resolved."""
        return resolved(self._read_yaml())

    def read_saved_config(self) -> dict[str, Any]:
        """Return the config as `write_config` takes it. No link but `${impl}` survives."""
        written = self._read_yaml()
        saved: dict[str, Any] = with_links(resolved(written), written)
        return saved

    def _read_yaml(self) -> dict[str, Any]:
        """Read it without whatever tells Hydra to load or run something else: the folder may be someone else's."""
        config = upgrade_config(load_config(self.config_file))
        return {str(key): value for key, value in config.items() if key not in ("defaults", "hydra")}

    def read_result(self) -> Result:
        result = read_json(self.result_file)
        check_format(self.result_file, result.get("format"), FORMAT)
        if missing := RESULT_KEYS - result.keys():
            raise InputError(f"{self.result_file} is damaged: it has no {min(missing)!r}.")
        if wrong := [key for key, value in result.items() if not has_right_type(key, value)]:
            raise InputError(f"{self.result_file} is damaged: its {wrong[0]!r} is {result[wrong[0]]!r:.40}.")
        return cast(Result, result)

    def mark_created(self, **entries: Unpack[Result]) -> None:
        # Every result has these keys, however early the run ends.
        measured = ("samples_per_s", "peak_rss_mb", "peak_device_mb", "prepare")
        unknown = dict.fromkeys((*measured, "error", "weights_sha256", "data", "checks", "numerics", "resumed_from"))
        empty: dict[str, Any] = {key: {} for key in ("metrics", "tuned", "skipped", "time_s", "backends")}
        write_json(self.result_file, {"format": FORMAT, "status": "running", "steps": 0, **unknown, **empty, **entries})

    def mark_prepared(self, prepared: Prepared, files: dict[str, str]) -> None:
        cost = {"time_s": prepared.time_s, "peak_rss_mb": prepared.peak_rss_mb, "cached": prepared.cached}
        data = {key: getattr(prepared, key) for key in DATA_KEYS}
        said = {key: list(map(masked, data[key])) for key in ("notes", "facts")}
        self.record(prepare=cost, data=data | said | {"files": files})

    def mark_loaded(self, sources: Sources, libraries: dict[str, str]) -> None:
        # A module's first digest stays, since that is of the text that was imported.
        self.record(sources=sources | self.read_result().get("sources", {}), libraries=libraries)

    def mark_resumed(self, step: int) -> None:
        self._rewind(step)
        self.record(resumed_from=[*(self.read_result()["resumed_from"] or []), step], metrics={}, weights_sha256=None)

    def mark_training(
        self, started: float, device: str, numerics: dict[str, Any], n_parameters: int, in_distribution: bool = False
    ) -> None:
        self.record(
            started=started,
            device=device,
            numerics=numerics,
            n_parameters=n_parameters,
            sampler_equal_in_distribution=in_distribution,
        )

    def mark_measured(self, measurements: Result) -> None:
        # The checks of a rank that has found a mismatch stay.
        self.record(**measurements | {"checks": self.read_result()["checks"] or measurements["checks"]})

    def add_warnings(self, warnings: list[str]) -> None:
        if warnings:
            self.record(warnings=list(dict.fromkeys([*self.read_result().get("warnings", []), *warnings])))

    def record(self, **entries: Unpack[Result]) -> None:
        """Add entries to the result."""
        with self._lock("result"):
            write_json(self.result_file, self.read_result() | entries)

    def end(self, status: Status, error: str | None = None) -> bool:
        """Record how the run ended, unless another process has. Return whether this one was the first."""
        with self._lock("result"):
            if (result := self.read_result())["status"] != "running":
                return False
            n_steps = self.steps_file.read_bytes().count(b"\n") if self.steps_file.exists() else 0
            write_json(
                self.result_file, result | {"status": status, "error": error and masked(error), "steps": n_steps}
            )
            return True

    def _rewind(self, step: int) -> None:
        """Forget what came after that step's checkpoint, which is saved before that step's validation."""
        steps, validations = (file.read_bytes().split(b"\n")[:-1] if file.exists() else [] for file in self._logs)
        if len(steps) < step:
            raise InputError(f"{self.steps_file} has only {len(steps):,} of the {step:,} steps before the checkpoint.")
        kept = (
            steps[:step],
            list(takewhile(lambda line: line[:1] == b"{" and json.loads(line)["step"] < step, validations)),
        )
        for file, lines in zip(self._logs, kept, strict=True):
            if file.exists():
                os.truncate(file, sum(len(line) + 1 for line in lines))
        for stale in (self.mismatch_file, *self.path.glob("checkpoints/.*.partial")):
            stale.unlink(missing_ok=True)

    @property
    def _logs(self) -> tuple[Path, Path]:
        return self.steps_file, self.validation_file

    def read_steps(self) -> list[dict[str, Any]]:
        return list(_records(self.steps_file))

    def read_all_validations(self) -> dict[int, dict[str, float]]:
        """Return the metrics of each validation, by its step."""
        records = _records(self.validation_file) if self.validation_file.exists() else ()
        return {x["step"]: {k: math.nan if v is None else v for k, v in x.items() if k != "step"} for x in records}

    def read_validations(self, metric: str) -> dict[int, float]:
        """Return the metric at each step at which it was validated, and was defined."""
        try:
            values = {int(record["step"]): record.get(metric) for record in _records(self.validation_file)}
            return {step: float(value) for step, value in values.items() if value is not None}
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.validation_file} is damaged: a line is no whole validation.") from error

    def read_curves(self, n_steps: int | None = None) -> Curves:
        """Read the steps, and refuse a file that has not `n_steps` of them."""
        numbers = count(1)
        try:
            curves = Curves.of(step for step, _ in zip(_records(self.steps_file), numbers, strict=False))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise InputError(f"{self.steps_file}, line {next(numbers) - 1} is damaged: it is no whole step.") from error
        if n_steps not in (None, len(curves.loss)):
            raise InputError(f"{self.steps_file} has {len(curves.loss)} of the run's {n_steps} steps.")
        return curves

    def set_aside(self) -> Path:
        """Move a sweep's job out of the way of a new one. Returns where to."""
        names = (self.path.parent / SUPERSEDED / f"{self.path.name}-{k}" for k in count(1))
        (kept := next(path for path in names if not os.path.lexists(path))).parent.mkdir(exist_ok=True)
        if self.path.is_symlink():
            kept.symlink_to(self.path.resolve())
            self.path.unlink()
            return kept
        kept.mkdir()
        for entry in sorted(self.path.iterdir(), key=lambda entry: entry in (self.config_file, self.result_file)):
            if entry.name != ".locks":  # The config and the result go last, so that a kill leaves the job stale.
                entry.rename(kept / entry.name)
        return kept


def _records(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of a JSON Lines file, but for a last one that a kill cut short."""
    if not file.exists():
        return
    with file.open("rb") as lines:
        for number, line in enumerate((line for line in lines if line.endswith(b"\n")), 1):
            try:
                yield json.loads(line)
            except ValueError as error:
                raise InputError(f"{file}, line {number} is damaged: {error}.") from error


def shard_folders(checkpoint: Path) -> list[Path]:
    """Return the folders with a checkpoint's sharded tensors. A save that was killed leaves a second one."""
    return sorted(checkpoint.parent.glob(f"{checkpoint.stem}.shards-{'[0-9a-f]' * 8}"))


def remove_with_shards(file: Path) -> None:
    file.unlink()
    for folder in shard_folders(file):
        shutil.rmtree(folder)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Thirty times as fast as OmegaConf's, and like it takes 1e-4 for a number."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def load_config(file: Path) -> dict[str, Any]:
    """Read a run.yaml as it was written."""
    try:
        config = yaml.load(file.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict) or not _is_whole(config):
        raise InputError(f"{file} is damaged: it is not a whole config.")
    return config


def _is_whole(config: dict[str, Any]) -> bool:
    sections = {name: config.get(name) for name in CONFIG_SECTIONS}
    has_sections = all(
        isinstance(node, dict) and CONFIG_SECTIONS[name] <= node.keys() for name, node in sections.items()
    )
    return has_sections and {"seed", "impl"} <= config.keys()
