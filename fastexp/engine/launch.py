"""Starting or resuming a job, and seeing it end. Nothing here needs torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastexp.config.app import Job
from fastexp.config.resuming import LIMITS, changes, forbidden_change
from fastexp.engine.processes import Stage, run_stage
from fastexp.engine.worker import work
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write
from fastexp.support.machine import git_commit, hardware, torchrun_size, versions
from fastexp.support.signals import interruption
from fastexp.support.terminal import log

Runner = Callable[[RunFolder], bool]
ROUNDING_KEYS = ("trainer.ranks", "trainer.accumulate", "trainer.threads", "trainer.device")


def launch(stage: Stage, job: Job) -> dict[str, Any]:
    """Run the job to its end, and return its result."""
    folder, trainer = RunFolder(job.folder), job.config["trainer"]
    with interruption.handled():
        n_ranks = trainer["ranks"] if stage == "train" else 1
        run: Runner = partial(run_stage, stage, n_ranks=n_ranks)
        if stage == "train" and torchrun_size():
            from fastexp.engine.torchrun import lead_or_follow

            run = lead_or_follow(job)
        elif not trainer["isolate"] and n_ranks == 1:
            run = partial(work, stage)

        with folder.claimed():
            if job.resumes and stage == "train":
                return _resume(folder, job, run)
            if folder.steps_file.exists() or (folder.result_file.exists() and _was_cut_short(folder.read_result())):
                raise InputError(
                    f"{folder.path} already holds a run. Choose another folder, or go on with resume={folder.path}"
                )
            return _run(folder, job, run, command=stage, overrides=job.overrides)


def _run(folder: RunFolder, job: Job, run: Runner, **entries: Any) -> dict[str, Any]:
    folder.write_config(job.config)
    folder.start_result(
        **entries,
        launch=job.launch,
        command_line=job.command_line,
        versions=versions(),
        git_commit=git_commit(),
        hardware=hardware(),
    )
    if run(folder):
        folder.end("finished")
    elif folder.end("failed", message := "Another rank of this job has ended. Its own output says why."):
        log.error(message)
    return folder.read_result()


def _was_cut_short(result: dict[str, Any]) -> bool:
    return result["command"] == "train" and result["status"] in ("running", "killed", "interrupted")


def _resume(folder: RunFolder, job: Job, run: Runner) -> dict[str, Any]:
    """Until training has begun again, any refusal or failure leaves the run as it was."""
    changed = changes(folder, job.config)
    if reason := forbidden_change(changed):
        raise InputError(f"{folder.path} cannot be resumed with other settings: {reason}.")
    before: dict[str, Any] = {"command": "train", "status": None, "overrides": [], "data": None}
    if folder.result_file.exists():
        folder.end("killed", "It died together with its command.")
        before = folder.read_result()
    if before["command"] != "train" and not job.in_sweep:
        raise InputError(f"{folder.path} is of `python -m fastexp.prepare`. Give that command again.")
    if (before["command"], before["status"]) == ("train", "finished") and not changed.keys() & set(LIMITS):
        log.info(
            "It has already finished." + " To train on, raise trainer.max_steps or max_epochs." * (not job.in_sweep)
        )
        return before
    for key in changed.keys() & set(ROUNDING_KEYS):
        log.warning(
            "{} goes from {} to {}, so the rest is not bit for bit an unbroken run's.".format(key, *changed[key])
        )

    kept = {file: file.read_bytes() for file in (folder.config_file, folder.result_file) if file.exists()}
    overrides = {word.partition("=")[0]: word for word in [*before["overrides"], *job.overrides]}
    earlier = before.get("resumed_from") or []
    try:
        result = _run(
            folder,
            job,
            run,
            command="train",
            overrides=[*overrides.values()],
            data=before["data"],
            resumed_from=earlier,
        )
    finally:
        if not (
            has_begun := folder.result_file.exists() and (folder.read_result().get("resumed_from") or []) != earlier
        ):
            for file, content in kept.items():
                with atomic_write(file) as stream:
                    stream.write(content)
    if not has_begun:
        raise InputError(f"{folder.path} was not resumed, and is as it was.")
    return result
