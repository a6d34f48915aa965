"""A command that Slurm requeues or torchrun restarts is given again, word for word, and must find its folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from fastexp.support.files import digest_json
from fastexp.support.machine import torchrun_size
from fastexp.support.terminal import log

NOTES = Path("outputs/.restarts")
"""Under the working folder, which unlike the cache is sure to be seen from the job's next machine."""


def earlier_folder(command: Sequence[str]) -> Path | None:
    """The run or sweep that an earlier attempt at this command began."""
    for note, may_be_repeat in _notes(command).items():
        if may_be_repeat and note.is_file():
            return Path(note.read_text(encoding="utf-8"))
    return None


def note_folder(command: Sequence[str], folder: Path) -> None:
    try:
        for note in _notes(command):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(str(folder), encoding="utf-8")
    except OSError as error:
        log.warning(f"If this job is restarted, it will not resume by itself: {error}")


def _notes(command: Sequence[str]) -> dict[Path, bool]:
    """The file for each scheduler that may repeat this command, and whether it may have done so already."""
    attempts = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        attempts[f"Slurm {job}"] = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if torchrun_size() and os.environ["RANK"] != "0":
        return {}
    if torchrun_size() and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        agent = psutil.Process(os.getppid())  # It outlives restarts, and does not count those that other nodes cause.
        attempts[f"torchrun {agent.pid} {agent.create_time()}"] = True
    return {NOTES / digest_json([name, *command]): may_be_repeat for name, may_be_repeat in attempts.items()}
