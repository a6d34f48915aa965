"""Whether a job that a sweep finds in its folder is still what the same command would produce."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastexp.jobs.command_line import Job
from fastexp.jobs.processes import Stage, run_stage
from fastexp.jobs.worker import work
from fastexp.runs.folder import Curves, Result, RunFolder, is_same_data
from fastexp.runs.mirror import local_checkpoint
from fastexp.support.config_keys import resolved
from fastexp.support.errors import InputError, listing
from fastexp.support.files import digest_file, file_stamp
from fastexp.support.sources import edited, upgraded

FIRST_STEP_RTOL = 1e-5
_prepared: dict[str, dict[str, Any] | None] = {}
"""Only the dataset can tell which files it reads. That takes a process, which the jobs of one launch share."""


def why_stale(folder: RunFolder, job: Job) -> str | None:
    """Return why the job must run again from its start, or None if all that it has read is unchanged."""
    if not folder.result_file.exists():
        return "Its result.json is missing" if folder.steps_file.exists() else None
    try:
        result = folder.read_result()
        curves = folder.read_curves(result["steps"]) if result["status"] == "finished" else None
        checked = [RunFolder(file.parent).read_result() for file in folder.path.glob("*/result.json")]
    except InputError as error:
        return str(error).rstrip(".")
    if result["command"] != "train":
        return None

    if reason := _why_other_code(result, checked) or _why_other_files(result, job):
        return reason
    has_own_code = len(result.get("sources", {})) > 1 or "items_digest" in result
    if curves is not None and has_own_code:
        return _why_other_start(folder, result, curves, job)
    return "The data has changed" if result["data"] and not is_same_data(result["data"], _data_now(job)) else None


def _why_other_code(result: Result, checked: list[Result]) -> str | None:
    if result["steps"] and "sources" not in result:
        return "It has no record of its code"
    versions = [*result.get("earlier_code", []), result, *checked]
    if names := [name for version in versions for name in edited(version.get("sources") or {})]:
        return f"The code has changed ({listing(list(dict.fromkeys(names)), 3)})"
    if names := upgraded(result.get("libraries", {})):
        return f"A library has another version ({listing(names, 3)})"
    return None


def _why_other_files(result: Result, job: Job) -> str | None:
    if names := [name for name, stamp in result.get("files_read", {}).items() if file_stamp(Path(name)) != stamp]:
        return f"A file that it read has changed ({listing(names, 3)})"
    if result.get("init_from_digest"):
        config = resolved(job.config)
        start = local_checkpoint(config["init_from"], "best", Path(config["cache_dir"]))
        if start.is_file() and digest_file(start) != result["init_from_digest"]:
            return "The weights of init_from have changed"
    return None


def _why_other_start(folder: RunFolder, result: Result, curves: Curves, job: Job) -> str | None:
    # The user's code may read what no record shows, such as a variable, so the job's first step is taken again.
    compare, digest = job.config["compare"], result.get("items_digest")
    if "items_digest" in result and digest is None and not compare["trust_data"]:
        unknown = "Its Dataset could not be digested in full, and may have changed"
        if result["time_s"].get("total", 0) > compare["budget_s"]:  # Too much work to set aside unasked.
            raise InputError(
                f"{folder.path} has finished. {unknown}. If it has not, set compare.trust_data=true. "
                "To train again, choose another folder."
            )
        return unknown

    config = folder.read_saved_config() | {key: job.config[key] for key in ("dataset", "cache_dir")}
    with _rehearsed("first-step", config, digest) as scratch:
        now, steps = scratch.read_result(), scratch.read_steps()
    if now["data"] and not is_same_data(result["data"] or {}, now["data"]):
        return "The data has changed"
    if not steps or now["error"]:
        raise InputError(f"Whether {folder.path} is up to date is not known, since it now fails: {now['error']}")
    if now.get("items_digest") != digest:
        return "The Dataset's items have changed"
    pairs = (steps[0]["loss"], curves.loss[0]), (steps[0]["grad_norm"], curves.grad_norm[0])
    is_same = all(found is None or math.isclose(found, x, rel_tol=FIRST_STEP_RTOL) for found, x in pairs)
    is_comparable = now["device"] == result["device"] and not result.get("resumed_from")  # Dropout would differ.
    return "Its first step now gives another loss or gradient" if is_comparable and not is_same else None


def _data_now(job: Job) -> dict[str, Any]:
    config = resolved(job.config)
    key = json.dumps([job.launch, config["dataset"], config["cache_dir"]])
    if key not in _prepared:
        with _rehearsed("store", job.config) as scratch:
            _prepared[key] = scratch.read_result()["data"]
    if (data := _prepared[key]) is None:
        raise InputError(f"The data cannot be read, so whether {job.folder} is up to date is not known.")
    return data


@contextmanager
def _rehearsed(stage: Stage, config: dict[str, Any], items_digest: str | None = None) -> Iterator[RunFolder]:
    """Run the stage in a scratch folder, and yield that."""
    with TemporaryDirectory(prefix="fastexp-") as scratch:
        folder, n_ranks = RunFolder(Path(scratch)), config["trainer"]["ranks"] if stage == "first-step" else 1
        folder.write_config(config | {"logger": None})
        folder.mark_created(command="prepare", overrides=[], hardware={}, in_sweep=True, items_digest=items_digest)
        if config["trainer"]["isolate"] or n_ranks > 1:
            run_stage(stage, folder, n_ranks)
        else:
            work(stage, folder)
        yield folder
