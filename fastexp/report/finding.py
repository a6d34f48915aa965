"""Finding the runs in some folders, and standing in for the jobs of a sweep that are missing or cannot be read."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from fastexp.report.runs import Run
from fastexp.result import Result, Status
from fastexp.run_folder import RESULT_FILE, SUPERSEDED, Curves, RunFolder
from fastexp.support.config_keys import get_key, has_key, resolved, set_key
from fastexp.support.errors import InputError
from fastexp.support.secrets import hide
from fastexp.support.terminal import describe_mistake
from fastexp.sweep_plan import PLAN_FILE, PlannedJob, read_plan

SWEPT_SIDES = re.compile(r"(?P<key>([\w.]+\.)?impl|trainer\.compile)=(choice\()?(?P<values>\w+(, ?\w+)+)\)?")


def find_runs(roots: Iterable[Path]) -> tuple[list[Run], list[str]]:
    """The training runs in or under the folders, in the order of their sweeps, and what else cannot be read."""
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
    """A run whose config alone is whole is among both the runs and the problems."""
    runs, unread = {}, {}
    folders = sorted(_run_folders(root), key=lambda folder: [(len(name), name) for name in folder.path.parts])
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


def _run_folders(root: Path) -> Iterator[RunFolder]:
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
    try:
        jobs = _planned_jobs(sweep, runs) if has_plan else _jobs_of_old_sweep(sweep, runs)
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
    """Without a plan, a job that another launch made, with other overrides, may be the one that seems missing."""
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


def _jobs_of_old_sweep(sweep: Path, runs: Mapping[Path, Run]) -> list[PlannedJob]:
    """Format 1 may have no plan. Each of its runs then calls for every side that its command line swept."""
    own = [run for path, run in runs.items() if path.parent == sweep and run.is_readable]
    jobs = {
        frozenset(run.result["overrides"]): PlannedJob(run.result["overrides"], run.folder.path.name) for run in own
    }
    for run in own:
        for swept in filter(None, map(SWEPT_SIDES.fullmatch, run.result.get("command_line", []))):
            others = [word for word in run.result["overrides"] if not word.startswith(f"{swept['key']}=")]
            for value in re.findall(r"\w+", swept["values"]):
                overrides = [*others, f"{swept['key']}={value.capitalize() if value in ('true', 'false') else value}"]
                jobs.setdefault(frozenset(overrides), PlannedJob(overrides))
    is_whole = all(job.folder for job in jobs.values())
    return [] if is_whole else list(jobs.values())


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
    """It has the commit and the hardware of a run beside it, so that it is compared where the real one would be."""
    result: Result = {"command": "train", "status": status, "error": f"{error} Repeat the sweep to make it again."}
    result |= {"git_commit": like.get("git_commit"), "hardware": like.get("hardware", {}), "overrides": []}
    result |= {"steps": 0, "metrics": {}, "data": None, "checks": None}
    return Run(folder, config, result, Curves.of([]))
