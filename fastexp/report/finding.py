"""Finding the runs in some folders, and standing in for the jobs of a sweep that are missing or cannot be read."""

import copy
import os
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from fastexp.report.runs import Run
from fastexp.result import Result, Status
from fastexp.run_folder import RESULT_FILE, SUPERSEDED, Curves, RunFolder
from fastexp.support.config_keys import FOLLOWS_IMPL, find_pairs
from fastexp.support.errors import InputError
from fastexp.support.terminal import describe_mistake

SWEPT_IMPL = re.compile(r"(?P<key>([\w.]+\.)?impl)=(choice\()?(?P<values>\w+(, ?\w+)+)\)?")


def find_runs(roots: Iterable[Path]) -> tuple[list[Run], list[str]]:
    """The training runs in or under the folders, in the order of their numbers, and what else cannot be read."""
    runs: dict[Path, Run] = {}
    problems: list[str] = []
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder.")
        found, unread = _read_all(root.resolve())
        if not any(run.is_readable for run in found):
            nothing = f"{root} holds no training run: no folder in it has one's run.yaml and {RESULT_FILE}."
            raise InputError(next(iter(unread.values()), nothing))
        runs |= {run.folder.path: run for run in found}
        lost = {path: problem for path, problem in unread.items() if path not in runs}
        runs |= {run.folder.path: run for run in _missing(found, root.resolve(), lost)}
        problems += [problem for path, problem in lost.items() if path not in runs]
    return list(runs.values()), problems


def _read_all(root: Path) -> tuple[list[Run], dict[Path, str]]:
    """A run whose config alone is whole is among both the runs and the problems."""
    runs, configs, unread = [], {}, {}
    for folder in sorted(_run_folders(root), key=lambda folder: [(len(name), name) for name in folder.path.parts]):
        try:
            if folder.path.is_symlink():
                raise InputError(f"{folder.path} is a symbolic link. Put the job itself there.")
            configs[folder] = folder.read_config()
            if (result := folder.read_result())["command"] == "train":
                steps = folder.read_curves(result["steps"] if result["status"] == "finished" else None)
                runs.append(Run(folder, configs.pop(folder), result, steps))
            else:
                del configs[folder]
        except (InputError, OSError) as error:
            unread[folder.path] = describe_mistake(error)
    like = next((run.result for run in runs), Result())
    damaged = [_stand_in(folder, config, like, "damaged", unread[folder.path]) for folder, config in configs.items()]
    return runs + damaged, unread


def _run_folders(root: Path) -> Iterator[RunFolder]:
    for parent, names, _ in os.walk(root):
        if SUPERSEDED in names:
            names.remove(SUPERSEDED)
        links = (Path(parent, name) for name in names if Path(parent, name).is_symlink())
        for folder in map(RunFolder, [Path(parent), *links]):
            records = folder.result_file, folder.config_file, folder.steps_file, folder.log_file
            if sum(file.exists() for file in records) > 1:  # One alone may be another program's.
                yield folder


def _missing(runs: list[Run], root: Path, lost: dict[Path, str]) -> Iterator[Run]:
    """A stand-in for each `impl` that a job's command swept, where the sweep's folder has no such job."""
    present = {(run.folder.path.parent, run.group, _impls(run.config)) for run in runs}
    for run in (run for run in runs if run.folder.path != root):
        for swept in filter(None, map(SWEPT_IMPL.fullmatch, run.result.get("command_line", []))):
            for value in re.findall(r"\w+", swept["values"]):
                override, sweep = f"{swept['key']}={value}", run.folder.path.parent
                config = _with_impl(run, swept["key"], value)
                if (sweep, run.group, _impls(config)) not in present:
                    present.add((sweep, run.group, _impls(config)))
                    suspects = {path: problem for path, problem in lost.items() if path.parent == sweep}
                    path = next(iter(suspects)) if len(suspects) == 1 else sweep / f"missing-{len(present)}"
                    error = " ".join([f"No job with {override} can be read.", *list(suspects.values())[:3]])
                    stand_in = _stand_in(RunFolder(path), config, run.result, "missing", error)
                    stand_in.result["overrides"] = [
                        override if word.startswith(f"{swept['key']}=") else word for word in run.result["overrides"]
                    ]
                    yield stand_in


def _with_impl(run: Run, key: str, value: str) -> dict[str, Any]:
    config = copy.deepcopy(run.config)
    if key == "impl":
        follows = find_pairs(run.folder.read_saved_config())
        parts = [part for part, impl in follows.items() if impl == FOLLOWS_IMPL]
        config["impl"] = value
    else:
        parts = [part for part in run.impls if f"{part}.impl" == key]
    for part in parts:
        reduce(getitem, part.split("."), config)["impl"] = value
    return config


def _impls(config: dict[str, Any]) -> str:
    return repr(sorted(find_pairs(config).items()))


def _stand_in(folder: RunFolder, config: dict[str, Any], like: Result, status: Status, error: str) -> Run:
    """It has the commit and the hardware of a run beside it, so that it is compared where the real one would be."""
    result: Result = {"command": "train", "status": status, "error": f"{error} Repeat the sweep to make it again."}
    result |= {"git_commit": like.get("git_commit"), "hardware": like.get("hardware", {}), "overrides": []}
    result |= {"steps": 0, "metrics": {}, "data": None, "checks": None}
    return Run(folder, config, result, Curves.of([]))
