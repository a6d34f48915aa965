"""Runs as a comparison sees them: reading them from folders, and standing in for a sweep's missing jobs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from omegaconf import OmegaConf

from fastexp.runs.folder import (
    RESULT_FILE,
    STEP_PHASES,
    SUPERSEDED,
    Curves,
    Result,
    RunFolder,
    Status,
    has_same_files,
    is_same_data,
)
from fastexp.runs.plan import PLAN_FILE, PlannedJob, read_plan
from fastexp.runs.upgrade import upgrade_plan
from fastexp.support.config_keys import (
    COMPILED_MODEL,
    COMPONENTS,
    MACHINE_KEYS,
    PLACE_KEYS,
    RECORDING_KEYS,
    SHARD_KEY,
    SWITCHES,
    comparable_text,
    differing,
    find_pairs,
    flatten,
    get_key,
    has_key,
    is_data_path,
    resolved,
    set_key,
)
from fastexp.support.errors import InputError
from fastexp.support.secrets import hide
from fastexp.support.terminal import describe_mistake
from fastexp.verdict import Footprint

# Finished and unfinished runs, as a report sees them.

INCIDENTAL_KEYS = (*PLACE_KEYS, *RECORDING_KEYS, "check", "compare", "logger")
"""They do not change what is computed. Nor do paths: the data is identified by its fingerprint."""
PATHS = ("path", "store")
MAX_WARMUP_STEPS = 5


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    config: dict[str, Any]
    result: Result
    curves: Curves
    is_planned: bool = field(default=False, kw_only=True)
    """Whether a sweep's plan has it, so that a checked job is due even if it is bit-identical."""

    @property
    def n_steps(self) -> int:
        return len(self.curves.loss)

    @property
    def is_readable(self) -> bool:
        return self.result["status"] not in ("damaged", "missing")

    @property
    def finished(self) -> bool:
        return bool(self.result["status"] == "finished")

    @property
    def resumed_from(self) -> list[int]:
        """The steps after which another process went on. Starting again from nothing is no such break."""
        return [step for step in self.result.get("resumed_from") or [] if step]

    @property
    def is_settling_job(self) -> bool:
        return self.config["check"]["settles"] is not None

    @property
    def is_checked(self) -> bool:
        return "checked" in self.impls.values() or bool(self.config["check"]["against"])

    @property
    def over(self) -> str | None:
        """The key of `compare.over`, if it is a component's own. It is then one more part with sides."""
        key: str = self.config["compare"]["over"] or ""
        return key if key.partition(".")[0] in COMPONENTS and not key.endswith(".impl") else None

    def validations(self, metric: str) -> dict[int, float]:
        """Return a metric, such as "val/loss", by step. A damaged file gives none, since no verdict needs them."""
        try:
            return self.folder.read_validations(metric.removeprefix("val/"))
        except (InputError, OSError):
            return {}

    @property
    def data(self) -> dict[str, Any]:
        """Empty if the run ended before its data was prepared."""
        return self.result["data"] or {}

    @property
    def checks(self) -> dict[str, Any]:
        """Empty unless the run was a checked one."""
        return self.result["checks"] or {}

    @cached_property
    def footprint(self) -> Footprint:
        host, libraries = self.result.get("peak_rss_mb"), self.result.get("libraries_mb")
        peaks = {"host": host, "GPU": self.result.get("peak_device_mb")}
        return Footprint(
            {where: peak for where, peak in peaks.items() if peak},
            data_mb=host - libraries if host and libraries is not None else None,
            prepare_s=(self.result.get("prepare") or {}).get("time_s") or 0,
            is_isolated=get_key(self.config, "trainer.isolate") is not False,
        )

    @property
    def footprint_by_rank(self) -> Footprint:
        """With the largest rank's peak too, which is what sharding saves."""
        peak = max(self.result.get("peak_rss_mb_by_rank") or [0])
        return self.footprint._replace(peaks_mb={**self.footprint.peaks_mb, **({"rank": peak} if peak else {})})

    @property
    def fingerprint(self) -> str | None:
        return self.data.get("fingerprint")

    @cached_property
    def impls(self) -> dict[str, str]:
        """A compiled model, or sharding, counts as the optimized side of one more pair."""
        values = {part: get_key(self.config, key) for part, key in SWITCHES.items()}
        switched = {part: "checked" if value == "checked" else "optimized" for part, value in values.items() if value}
        return find_pairs(self.config) | switched

    @cached_property
    def sides(self) -> dict[str, str]:
        """Which side of each pair trained, and the value of the key that `compare.over` names."""
        trained = {part: "reference" if impl == "reference" else "optimized" for part, impl in self.impls.items()}
        trained |= {part: "reference" for part in SWITCHES if part not in trained}
        return trained | ({self.over: repr(get_key(self.config, self.over))} if self.over else {})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that must be equal for two runs to be compared, but for their data."""
        ignored = {*MACHINE_KEYS, *INCIDENTAL_KEYS, *SWITCHES.values(), f"{SHARD_KEY}_blocks"}
        return {
            key: value
            for key, value in flatten(self.config).items()
            if not ({key, key.split(".")[0]} & ignored or key.split(".")[-1] == "impl" or is_data_path(key, value))
            and not f"{key}.".startswith(f"{self.over}.")
        }

    @cached_property
    def group(self) -> str:
        """A key that is equal for runs that can be compared."""
        return comparable_text({key: value for key, value in self.settings.items() if not key.startswith("dataset.")})

    @cached_property
    def machine(self) -> dict[str, Any]:
        flat = flatten(self.config)
        chosen = {key: flat.get(key) for key in MACHINE_KEYS if key != "trainer.device"}
        return {**chosen, "device": self.result.get("device"), "hardware": self.result["hardware"]}

    @cached_property
    def phase_times(self) -> NDArray[np.float64]:
        """(steps, STEP_PHASES) seconds, without those that compile, or the first, which warm the caches."""
        return np.delete(self.curves.time_s, self._cold_steps, axis=0)

    @cached_property
    def _cold_steps(self) -> list[int]:
        warmup = min(max(self.n_steps // 5, 1), MAX_WARMUP_STEPS)
        cold = [start + k for start in (0, *self.resumed_from) for k in range(warmup) if start + k < self.n_steps]
        return [*cold, *np.flatnonzero(self.curves.compiled).tolist()]

    @property
    def step_s(self) -> float:
        return float(self.phase_times.sum(1).mean()) if len(self.phase_times) else 0.0

    @property
    def samples_per_s(self) -> float:
        return float(np.delete(self.curves.samples, self._cold_steps).mean()) / self.step_s if self.step_s else 0.0

    @property
    def commit(self) -> str | None:
        return self.result.get("git_commit")

    @cached_property
    def identity_but_for_seed(self) -> str:
        return repr(
            (self.settings | {"seed": None}, self.fingerprint, self.impls, self.sides, self.machine, self.commit)
        )

    def share_of_step(self, part: str) -> float | None:
        """Return a part's share of a step. It is an upper bound, since the sampler and the dataset share `data`."""
        if not len(self.phase_times) or not self.finished:
            return None
        shares = dict(zip(STEP_PHASES, (self.phase_times.mean(0) / self.step_s).tolist(), strict=True))
        loss = self.result.get("loss_share")
        model = shares["forward"] + shares["backward"] - (loss or 0)
        group = part.partition(".")[0] if part == self.over else part
        by_part = {"sampler": shares["data"], "dataset": shares["data"], "optimizer": shares["optimizer"]}
        return {**by_part, "loss": loss, "model": model, COMPILED_MODEL: model}.get(group)


@dataclass(frozen=True, eq=False)
class ScriptRun(Run):
    """A user's own script, which `fastexp.ab` has run. Its config is its command, and its steps have no phases."""

    step_times: NDArray[np.float64]

    @cached_property
    def impls(self) -> dict[str, str]:
        return {}

    @property
    def over(self) -> str | None:
        return None

    @cached_property
    def phase_times(self) -> NDArray[np.float64]:
        return np.zeros((0, len(STEP_PHASES)))

    @property
    def step_s(self) -> float:
        return float(self.step_times.mean()) if len(self.step_times) else 0.0

    @property
    def samples_per_s(self) -> float:
        return 0.0


def differences(a: Run, b: Run) -> list[str]:
    """Return what, other than `impl`, sets two runs apart."""
    apart = differing(a.settings, b.settings)
    swapped = [key for key in apart if key.endswith("._target_") and key in a.settings]
    groups = tuple(key.removesuffix("_target_") for key in swapped)
    keys = [key for key in apart if key in swapped or not key.startswith(groups)]
    if a.fingerprint and a.fingerprint == b.fingerprint and any(run.config["dataset"].get("store") for run in (a, b)):
        keys = [key for key in keys if not key.startswith("dataset.")]  # A store stands in for those settings.
    found = [f"{key} ({x} and {y})" for key, (x, y) in apart.items() if key in keys]
    if not found and a.machine["device"] == b.machine["device"]:  # The environment can overrule the config.
        first, second = (run.result.get("numerics") or {} for run in (a, b))
        found = [f"{key} ({x} and {second[key]})" for key, x in first.items() if second.get(key, x) != x]
    return found if same_data(a, b) else [*found, "their data"]


def same_data(a: Run, b: Run) -> bool:
    if a.fingerprint and b.fingerprint:
        inputs = a.data["inputs"]
        varied = [part for part, side in a.sides.items() if part.startswith("dataset") and side != b.sides.get(part)]
        if a.over in varied and all(a.config["dataset"].get(key) == b.config["dataset"].get(key) for key in PATHS):
            return has_same_files(a.data, b.data)  # The swept key is among the inputs, so those differ anyway.
        if inputs is None and any("." in part for part in varied):
            return has_same_files(a.data, b.data)  # Whether the two sides' items are alike is for a check to say.
        return is_same_data(a.data, b.data) or (inputs is not None and inputs == b.data["inputs"])
    return all(a.config["dataset"].get(key) == b.config["dataset"].get(key) for key in PATHS)


def edited_between(a: Run, b: Run) -> list[str]:
    """Return the modules that both runs imported, but with other contents."""
    first, second = (run.result.get("sources", {}) for run in (a, b))
    return [name for name, source in first.items() if second.get(name, source)["digest"] != source["digest"]]


def is_other_code(a: Run, b: Run) -> bool:
    return a.commit != b.commit or bool(edited_between(a, b))


# Finding the runs in some folders, and standing in for the jobs of a sweep that are missing or cannot be read.


def find_runs(roots: Iterable[Path]) -> tuple[list[Run], list[str]]:
    """Return the training runs in or under the folders, in the order of their sweeps, and what else cannot be read."""
    runs: dict[Path, Run] = {}
    problems: list[str] = []
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder.")
        found, unread = _read_all(root.resolve())
        if not any(run.is_readable for run in found.values()):
            nothing = f"{root} holds no training run: no folder in it has one's run.yaml and {RESULT_FILE}."
            raise InputError(next(iter(unread.values()), nothing))
        for sweep in dict.fromkeys(_sweep_of(path, root.resolve()) for path in found if path != root.resolve()):
            problems += _follow_plan(sweep, found, unread)
        runs |= found
        problems += [problem for path, problem in unread.items() if path not in runs]
    return list(runs.values()), list(dict.fromkeys(problems))


def read_run(folder: RunFolder) -> Run:
    config, result = hide(folder.read_config()), folder.read_result()  # Format 1 may hold secrets.
    return Run(folder, config, result, folder.read_curves(result["steps"] if result["status"] == "finished" else None))


def _read_all(root: Path) -> tuple[dict[Path, Run], dict[Path, str]]:
    """Return the runs, and why the others cannot be read. One whose config is whole also gets a stand-in."""
    runs, unread = {}, {}
    folders = sorted(run_folders(root), key=lambda folder: [(len(name), name) for name in folder.path.parts])
    for folder in folders:
        try:
            if folder.path.is_symlink():
                raise InputError(f"{folder.path} is a symbolic link. Put the job itself there.")
            if (run := read_run(folder)).result["command"] == "train":
                runs[folder.path] = run
        except (InputError, OSError) as error:
            unread[folder.path] = describe_mistake(error)
    like = next((run.result for run in runs.values()), Result())
    for path in (path for path in unread if not path.is_symlink()):
        with suppress(InputError, OSError):
            runs[path] = _stand_in(RunFolder(path), hide(RunFolder(path).read_config()), like, "damaged", unread[path])
    return {folder.path: runs[folder.path] for folder in folders if folder.path in runs}, unread


def run_folders(root: Path) -> Iterator[RunFolder]:
    for parent, names, _ in os.walk(root):
        if SUPERSEDED in names:
            names.remove(SUPERSEDED)
        links = (Path(parent, name) for name in names if Path(parent, name).is_symlink())
        for folder in map(RunFolder, [Path(parent), *links]):
            records = folder.result_file, folder.config_file, folder.steps_file, folder.log_file
            if sum(file.exists() for file in records) > 1:  # One alone may be another program's.
                yield folder


def _sweep_of(run: Path, root: Path) -> Path:
    """Return the nearest folder above the run that has a plan, or else its parent."""
    above = (folder for folder in run.parents if folder.is_relative_to(root))
    return next((folder for folder in above if (folder / PLAN_FILE).exists()), run.parent)


def _follow_plan(sweep: Path, runs: dict[Path, Run], unread: Mapping[Path, str]) -> list[str]:
    """Put a sweep's runs in their planned order, with a stand-in for each missing one. Returns the problems left."""
    has_plan = (sweep / PLAN_FILE).exists()
    own = {path.name: run.result for path, run in runs.items() if path.parent == sweep and run.is_readable}
    try:
        jobs = _planned_jobs(sweep, runs) if has_plan else upgrade_plan(own)
    except (InputError, OSError) as error:
        return [describe_mistake(error)]
    paths = [Path(os.path.normpath(sweep / (job.folder or f"missing-{k}"))) for k, job in enumerate(jobs)]
    present = [(job, runs[path]) for job, path in zip(jobs, paths, strict=True) if path in runs]
    problems = []
    for job, path in zip(jobs, paths, strict=True):
        fate = f"was refused. {job.refusal}" if job.refusal else f"is missing. {unread.get(path, '')}"
        problem = f"The job with {' '.join(job.overrides)} {fate}".strip()
        run = runs.pop(path, None) or _missing(job, RunFolder(path), present, problem)
        if run is None:
            problems.append(problem)
        elif has_plan or job.folder or not any(_has_same_sides(run, other) for _, other in present):
            runs[path] = replace(run, is_planned=has_plan)
    return problems


def _has_same_sides(a: Run, b: Run) -> bool:
    # Without a plan, a job that another launch made, with other overrides, may be the one that seems missing.
    return a.group == b.group and a.impls == b.impls


def _planned_jobs(sweep: Path, runs: Mapping[Path, Run]) -> list[PlannedJob]:
    """Return the jobs of each launch, from the latest. A launch is past once later ones have taken all its runs."""
    jobs: list[PlannedJob] = []
    for launch in reversed(read_plan(sweep).values()):
        folders, typed = {job.folder for job in jobs} - {None}, {tuple(job.overrides) for job in jobs}
        own = [job for _, job in sorted(launch.items()) if job.folder not in folders]
        if any(job.folder and Path(os.path.normpath(sweep / job.folder)) in runs for job in own):
            jobs += [job for job in own if job.folder or tuple(job.overrides) not in typed]
    return jobs


def _missing(job: PlannedJob, folder: RunFolder, present: list[tuple[PlannedJob, Run]], error: str) -> Run | None:
    """Return a stand-in, with the config of the nearest job that differs in plain keys alone, if there is one."""
    for other, run in sorted(present, key=lambda entry: len({*job.overrides} - {*entry[0].overrides})):
        changes = [word.lstrip("+") for word in job.overrides if word not in other.overrides]
        keys = [word.partition("=")[0] for word in changes]
        if run.is_readable and all(
            has_key(run.config, k) and not isinstance(get_key(run.config, k), dict) for k in keys
        ):
            saved, values = run.folder.read_saved_config(), OmegaConf.to_container(OmegaConf.from_dotlist(changes))
            for key in keys:
                set_key(saved, key, get_key(cast(dict[str, Any], values), key))
            stand_in = _stand_in(folder, resolved(saved), run.result, "missing", error)
            stand_in.result["overrides"] = job.overrides
            return stand_in
    return None


def _stand_in(folder: RunFolder, config: dict[str, Any], like: Result, status: Status, error: str) -> Run:
    # It has the commit and the hardware of a run beside it, so that it is compared where the real one would be.
    result: Result = {"command": "train", "status": status, "error": f"{error} Repeat the sweep to make it again."}
    result |= {"git_commit": like.get("git_commit"), "hardware": like.get("hardware", {}), "overrides": []}
    result |= {"steps": 0, "metrics": {}, "data": None, "checks": None}
    return Run(folder, config, result, Curves.of([]))
