"""Whether a job that a sweep finds in its folder is still what the same command would produce."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastexp.config.app import Job
from fastexp.engine.jobs.processes import run_stage
from fastexp.engine.jobs.sources import edited
from fastexp.engine.jobs.worker import work
from fastexp.result import is_same_data
from fastexp.run_folder import RunFolder, start_file
from fastexp.support.config_keys import resolved
from fastexp.support.errors import InputError, listing
from fastexp.support.files import digest_file
from fastexp.support.terminal import log

_prepared: dict[str, dict[str, Any] | None] = {}
"""Only the dataset can tell which files it reads. That takes a process, which the jobs of one launch share."""


def why_stale(folder: RunFolder, job: Job) -> str | None:
    if not folder.result_file.exists():
        return "Its result.json is missing" if folder.steps_file.exists() else None
    try:
        result = folder.read_result()
        if result["status"] == "finished":
            folder.read_curves(result["steps"])
        checked = [RunFolder(file.parent).read_result() for file in folder.path.glob("*/result.json")]
    except InputError as error:
        return str(error).rstrip(".")
    if result["command"] != "train":
        return None

    if result["steps"] and "sources" not in result:
        log.warning(f"{folder.path} has no record of its code. If that has been edited, choose another folder.")
    versions = [*result.get("earlier_code", []), result, *checked]
    if names := [name for version in versions for name in edited(version.get("sources") or {})]:
        return f"The code has changed ({listing(list(dict.fromkeys(names)), 3)})"
    if result["data"] and not is_same_data(result["data"], _data_now(job)):
        return "The data has changed"
    if result.get("init_from_digest") and (start := start_file(Path(resolved(job.config)["init_from"]))).is_file():
        return None if digest_file(start) == result["init_from_digest"] else "The weights of init_from have changed"
    return None


def _data_now(job: Job) -> dict[str, Any]:
    config = resolved(job.config)
    key = json.dumps([job.launch, config["dataset"], config["cache_dir"]])
    if key not in _prepared:
        with TemporaryDirectory(prefix="fastexp-") as scratch:
            (folder := RunFolder(Path(scratch))).write_config(job.config)
            folder.mark_created(command="prepare", overrides=[], hardware={}, in_sweep=True)
            if job.config["trainer"]["isolate"]:
                run_stage("store", folder)
            else:
                work("store", folder)
            _prepared[key] = folder.read_result()["data"]
    if (data := _prepared[key]) is None:
        raise InputError(f"The data cannot be read, so whether {job.folder} is up to date is not known.")
    return data
