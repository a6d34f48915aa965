"""Creating a folder atomically and only once, even when several jobs want it at the same time."""

import shutil
from collections.abc import Callable
from pathlib import Path

from fastexp.support.files import naming
from fastexp.support.terminal import waiting_for


def lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def create_once(path: Path, fill: Callable[[Path], None]) -> bool:
    """Unless `path` exists, have `fill` write a temporary folder and rename it. Return whether this call made it."""
    if path.exists():
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
    with waiting_for(lock_of(path), f"another job to finish {path}"):
        if path.exists():
            return False
        shutil.rmtree(partial, ignore_errors=True)  # A killed job may have left one.
        try:
            partial.mkdir()
            with naming(path):
                fill(partial)
            partial.rename(path)
            return True
        finally:
            shutil.rmtree(partial, ignore_errors=True)
