"""Starting a job and seeing it end. Nothing here needs torch."""

from typing import Any

from fastexp.config.app import Job
from fastexp.engine.processes import Stage, run_stage
from fastexp.engine.worker import work
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.machine import git_commit, hardware, versions


def launch(stage: Stage, job: Job) -> dict[str, Any]:
    """Run the job to its end, and return its result."""
    folder = RunFolder(job.folder)
    if folder.steps_file.exists() or (folder.result_file.exists() and folder.read_result()["status"] == "running"):
        raise InputError(f"{folder.path} already holds a run. Choose another folder, or delete this one.")
    folder.write_config(job.config)
    folder.start_result(
        command=stage, overrides=job.overrides, versions=versions(), git_commit=git_commit(), hardware=hardware()
    )
    if (run_stage if job.config["trainer"]["isolate"] else work)(stage, folder):
        folder.end("finished")
    return folder.read_result()
