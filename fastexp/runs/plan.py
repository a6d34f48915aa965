"""A sweep's plan.json: the jobs that each launch meant to run, and where they went. Reports find missing jobs by it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from fastexp.support.errors import InputError
from fastexp.support.files import check_format, read_json, write_json

FORMAT = 1
PLAN_FILE = "plan.json"


@dataclass(frozen=True)
class PlannedJob:
    overrides: list[str]
    folder: str | None = None
    """Relative to the sweep's, once the job has begun."""
    refusal: str | None = None


Launches = dict[str, dict[int, PlannedJob]]
"""The jobs by their number, for each command that has run in the folder, from the first."""


def read_plan(sweep: Path) -> Launches:
    path = sweep / PLAN_FILE
    saved = read_json(path)
    check_format(path, saved.get("format"), FORMAT)
    try:
        return {
            launch: {int(number): _job(**job) for number, job in jobs.items()}
            for launch, jobs in saved["launches"].items()
        }
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is damaged. Delete it, and repeat the sweep.") from error


def _job(overrides: list[str], folder: str | None, refusal: str | None) -> PlannedJob:
    if not all(isinstance(text, str) for text in (*overrides, folder or "", refusal or "")):
        raise TypeError
    return PlannedJob(overrides, folder, refusal)


def add_to_plan(sweep: Path, launch: str, jobs: Mapping[int, PlannedJob]) -> None:
    """Add or replace jobs of a launch. Its jobs call this from any process or machine."""
    with FileLock(sweep / ".plan.lock"):
        launches = read_plan(sweep) if (sweep / PLAN_FILE).exists() else {}
        launches.setdefault(launch, {}).update(jobs)
        saved = {name: {number: asdict(job) for number, job in own.items()} for name, own in launches.items()}
        write_json(sweep / PLAN_FILE, {"format": FORMAT, "launches": saved})
