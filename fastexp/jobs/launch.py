"""Starting or resuming a job, and seeing it end. Nothing here needs torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from fastexp.jobs.command_line import Job
from fastexp.jobs.processes import Stage, run_stage
from fastexp.jobs.resuming import LIMITS, changes, forbidden_change
from fastexp.jobs.staleness import why_stale
from fastexp.jobs.worker import work
from fastexp.runs.folder import Result, RunFolder, carried_over, n_resumes, remove_with_shards
from fastexp.runs.mirror import check_owns, mirroring
from fastexp.runs.reading import Run, differences, edited_between, read_run
from fastexp.runs.verdicts import differing_parts, judge
from fastexp.support.config_keys import differing
from fastexp.support.errors import InputError, listing
from fastexp.support.files import atomic_write
from fastexp.support.machine import git_commit, hardware, torchrun_size, versions
from fastexp.support.outputs import overwriting, refuse_foreign
from fastexp.support.sources import edited
from fastexp.support.terminal import log

# A job that is composed from a run's saved config: whether it has that run's data, and whether it reproduces it.


def expected_data(original: Path, job: Job) -> Result:
    """Return the entries by which the job stops if its data is another, unless its overrides ask for other data."""
    folder = RunFolder(original)
    changed = changes(folder, job.config)
    is_only_moved = not forbidden_change(changed) and not changed.keys() & set(LIMITS)
    if is_only_moved or not any(key.startswith("dataset.") for key in changed):
        return {"rerun_of": str(original), "data": folder.read_result()["data"]}
    return {}


def say_whether_reproduced(original: Path, folder: RunFolder) -> None:
    # Nothing is said if the overrides have made it another experiment, or if the original is not whole.
    with suppress(InputError):
        before, now = read_run(RunFolder(original)), read_run(folder)
        if not before.finished or now.is_settling_job or differences(before, now) or differing_parts(before, now):
            return
        verdict = judge(before, now, [])
        folder.record(reproduced=verdict.name == "identical")
        if verdict.name != "identical":
            log.warning(f"This did not reproduce {original}. {verdict.reason} {_changes(before, now)}")
            folder.add_warnings([f"This did not reproduce the run whose config it has. {verdict.reason}"])


def _changes(before: Run, now: Run) -> str:
    first, second = (run.machine | run.result.get("versions", {}) for run in (before, now))
    names = [*differing(first, second), *(f"the code of {name}" for name in edited_between(before, now))]
    return f"What has changed: {listing(names)}." if names else "No change in the code or the machine is on record."


Runner = Callable[[RunFolder], bool]
ROUNDING_KEYS = ("trainer.ranks", "trainer.accumulate", "trainer.threads", "trainer.device")


def launch(stage: Stage, job: Job) -> Result:
    """Run the job to its end, and return its result."""
    folder = RunFolder(job.folder)
    overwrites = job.config["overwrite"] and (stage == "train" or not _holds_a_run(folder))
    if stage == "train":  # Saved, the key would also allow a rerun of this config to overwrite.
        job = replace(job, config=job.config | {"overwrite": False})
    if not job.resumes and not overwrites and not folder.was_claimed:
        _clear(folder, overwrites)  # Before a lock would mark the folder as fastexp's.
    with _runner(stage, job) as run, folder.claimed():
        if job.resumes and stage == "train":
            if not (reason := job.in_sweep and why_stale(folder, job)):
                return _resume(folder, job, run)
            log.info(f"{reason}, so this job runs again. The old run is kept in {folder.set_aside()}")
        _clear(folder, overwrites)
        if stage != "train" or not job.original:
            return _run(folder, job, run, command=stage, overrides=job.overrides)
        entries = expected_data(job.original, job) | {"command": stage, "overrides": job.overrides}
        if _run(folder, job, run, **entries)["status"] == "finished":
            say_whether_reproduced(job.original, folder)
        return folder.read_result()


def _runner(stage: Stage, job: Job) -> AbstractContextManager[Runner]:
    if stage == "train" and torchrun_size():
        from fastexp.jobs.torchrun import lead_or_follow

        return lead_or_follow(job)
    n_ranks = job.config["trainer"]["ranks"] if stage == "train" else 1
    is_apart = job.config["trainer"]["isolate"] or n_ranks > 1
    run: Runner = partial(run_stage, stage, n_ranks=n_ranks) if is_apart else partial(work, stage)
    return nullcontext(run)


def _run(folder: RunFolder, job: Job, run: Runner, **entries: Unpack[Result]) -> Result:
    mirror = job.config["trainer"]["mirror"] if entries["command"] == "train" else None
    if job.config["check"]["settles"]:  # It has the config of the run that it checks.
        mirror = None
    if mirror:
        check_owns(folder, mirror)
    folder.write_config(job.config)
    entries |= {
        "launch": job.launch,
        "job_number": job.number,
        "command_line": [*job.command_line],
        "in_sweep": job.in_sweep,
    }
    folder.mark_created(**entries | {"versions": versions(), "git_commit": git_commit(), "hardware": hardware()})
    with mirroring(folder, mirror) if mirror else nullcontext():
        if run(folder):
            folder.end("finished")
        elif folder.end("failed", message := "Another rank of this job has ended. Its own output says why."):
            log.error(message)
    return folder.read_result()


def _clear(folder: RunFolder, overwrites: bool) -> None:
    """Make way for a new run, or stop if that would lose anything."""
    files = folder.files_in_the_way()
    if not overwrites and _holds_a_run(folder):
        raise InputError(f"{folder.path} already holds a run. Choose another folder, or set resume={folder.path}")
    with overwriting(overwrites, "overwrite=true"):
        refuse_foreign(files)
    for file in files:
        if file != folder.log_file or file.stat().st_size:  # The shell may be writing this command's output there.
            remove_with_shards(file)


def _holds_a_run(folder: RunFolder) -> bool:
    try:
        result = folder.read_result()
    except (InputError, FileNotFoundError):
        return folder.was_claimed and folder.steps_file.exists()
    was_cut_short = result["command"] == "train" and result["status"] in ("running", "killed", "interrupted")
    return was_cut_short or folder.steps_file.exists()


def _resume(folder: RunFolder, job: Job, run: Runner) -> Result:
    # Until training has begun again, any refusal or failure leaves the run as it was.
    changed = changes(folder, job.config)
    if reason := forbidden_change(changed):
        raise InputError(f"{folder.path} cannot be resumed with other settings: {reason}.")
    before: Result = {"command": "train", "status": "killed", "overrides": []}
    if folder.result_file.exists():
        folder.end("killed", "It died together with its command.")
        before = folder.read_result()
    if before["command"] != "train" and not job.in_sweep:
        raise InputError(f"{folder.path} is of `python -m fastexp.prepare`. Give that command again.")
    if (before["command"], before["status"]) == ("train", "finished") and not changed.keys() & set(LIMITS):
        advice = "" if job.in_sweep else " To train on, raise trainer.max_steps or max_epochs."
        log.info(f"It has already finished.{advice}")
        if not job.in_sweep:
            _other_code(before)
        elif any(key.startswith("compare.") for key in changed):  # The report goes by this launch's keys.
            folder.write_config(folder.read_saved_config() | {"compare": job.config["compare"]})
        return before
    if before["status"] == "finished":
        _check_is_raised(job.config["trainer"], changed, before)
    for key in changed.keys() & set(ROUNDING_KEYS):
        old, new = changed[key]
        log.warning(f"{key} goes from {old} to {new}, so the rest is not bit for bit an unbroken run's.")

    carried = carried_over(before)
    if earlier_code := _other_code(before):
        carried["earlier_code"] = [*before.get("earlier_code", []), earlier_code]
    kept = {file: file.read_bytes() for file in (folder.config_file, folder.result_file) if file.exists()}
    overrides = {word.partition("=")[0]: word for word in [*before["overrides"], *job.overrides]}
    try:
        result = _run(folder, job, run, **carried | {"overrides": [*overrides.values()]})
    finally:
        has_begun = folder.result_file.exists() and n_resumes(folder.read_result()) > n_resumes(before)
        if not has_begun:
            for file, content in kept.items():
                with atomic_write(file) as stream:
                    stream.write(content)
    if not has_begun:
        raise InputError(f"{folder.path} was not resumed, and is as it was.")
    return result


def _other_code(before: Result) -> dict[str, Any] | None:
    """Return the commit and the sources with which the run has trained so far, if they are no longer the same."""
    # It warns.
    if not before.get("steps"):
        return None
    commit, names = before.get("git_commit"), edited(before.get("sources", {}))
    if names:
        log.warning(f"The code has changed since this run's step {before['steps']:,}: {listing(names)}.")
    elif commit == git_commit():
        return None
    elif "sources" not in before:
        log.warning(f"The run began at commit {commit}, and this is {git_commit()}. Its code may have changed.")
    return {"git_commit": commit, "sources": before.get("sources"), "steps": before["steps"], "edited": names}


def _check_is_raised(trainer: dict[str, Any], changed: dict[str, tuple[Any, Any]], before: Result) -> None:
    # A run ends at whichever limit comes first, so raising another one does nothing.
    steps_before = changed.get("trainer.max_steps", [trainer["max_steps"]])[0]
    binding = "max_steps" if steps_before == before["steps"] else "max_epochs"
    if before.get("stopped_early"):
        binding = "patience"
    if f"trainer.{binding}" not in changed and trainer[binding] is not None:
        raise InputError(f"The run ended at trainer.{binding}={trainer[binding]}. Raise that too, or set it to null.")
