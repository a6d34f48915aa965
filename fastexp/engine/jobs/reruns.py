"""A job that is composed from a run's saved config: whether it has that run's data, and whether it reproduces it."""

from contextlib import suppress
from pathlib import Path

from fastexp.config.app import Job
from fastexp.config.resuming import LIMITS, changes, forbidden_change
from fastexp.report.finding import read_run
from fastexp.report.pairing import differing_parts
from fastexp.report.runs import Run, differences, edited_between
from fastexp.report.verdicts import judge
from fastexp.result import Result
from fastexp.run_folder import RunFolder
from fastexp.support.config_keys import differing
from fastexp.support.errors import InputError, listing
from fastexp.support.terminal import log


def expected_data(original: Path, job: Job) -> Result:
    """Return the entries by which the job stops if its data is another, unless its overrides ask for other data."""
    folder = RunFolder(original)
    changed = changes(folder, job.config)
    is_only_moved = not forbidden_change(changed) and not changed.keys() & set(LIMITS)
    if is_only_moved or not any(key.startswith("dataset.") for key in changed):
        return {"rerun_of": str(original), "data": folder.read_result()["data"]}
    return {}


def say_whether_reproduced(original: Path, folder: RunFolder) -> None:
    """Nothing is said if the overrides have made it another experiment, or if the original is not whole."""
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
