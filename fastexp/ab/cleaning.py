"""Leaving nothing behind. As a program, this waits for the command to end, however it does, and cleans up after it."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from fastexp.ab.recorder.files import MADE_FOLDERS
from fastexp.ab.recorder.settings import VARIABLE


def processes_of(folder: Path) -> list[psutil.Process]:
    """Those of the runs in that folder. They are known by their environment, since launchers start new sessions."""
    found = psutil.process_iter(["environ"])
    return [process for process in found if f"{folder}/" in (process.info["environ"] or {}).get(f"{VARIABLE}_RUN", "")]


def kill(folder: Path) -> None:
    """At once, so that no script saves a checkpoint on its way out."""
    while processes := processes_of(folder):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def clean_up(scratch: Path) -> None:
    kill(scratch)
    for folder in sorted((link.readlink() for link in scratch.glob(f"{MADE_FOLDERS}/*")), reverse=True):
        with suppress(OSError):  # Something has written into it unseen.
            folder.rmdir()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    clean_up(Path(sys.argv[1]))
