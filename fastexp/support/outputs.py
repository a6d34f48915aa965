"""The one rule for what commands write: fastexp replaces only its own files, unless it is told to overwrite.

It knows its own by a hidden list beside them, of each file's name and stamp. So a file that was edited is the user's.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from fastexp.support.errors import InputError, listing
from fastexp.support.files import digest_json, file_stamp
from fastexp.support.machine import default_cache_dir

OWN_FILES = ".fastexp-files"
URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")
"""With one slash, since `Path` drops the second. One letter would be a drive."""

_overwrites: ContextVar[bool] = ContextVar("overwrites", default=False)
_switch: ContextVar[str | None] = ContextVar("switch", default=None)


@contextmanager
def overwriting(is_allowed: bool, switch: str) -> Iterator[None]:
    """Say for the block whether other files may be replaced, and which flag or key would allow it."""
    tokens = _overwrites.set(is_allowed), _switch.set(switch)
    try:
        yield
    finally:
        _overwrites.reset(tokens[0])
        _switch.reset(tokens[1])


def refuse_url(name: str, path: object) -> None:
    if URL.match(str(path)):
        raise InputError(f"{name} must be a local path, but {path} is a URL. Use a local folder, and copy the files.")


def refuse_foreign(paths: Iterable[Path]) -> None:
    """Stop if writing or deleting these would lose a file that fastexp did not write, or that has changed since."""
    foreign = [str(path) for path in paths if path.is_file() and path.stat().st_size and not _is_own(path)]
    if foreign and not _overwrites.get():
        allow = f", or allow it with {_switch.get()}" if _switch.get() else ""
        raise InputError(
            f"This would overwrite {listing(foreign, 3)}, which fastexp did not write or which has been edited since. "
            f"Choose another path{allow}."
        )


@contextmanager
def replacing(*paths: Path, list_in_cache: bool = False) -> Iterator[None]:
    """Refuse foreign files, and after the block, list what it has written to the paths as fastexp's own.

    Args:
        list_in_cache: For a folder in which another program reads every file.
    """
    refuse_foreign(paths)
    before = list(map(_version, paths))
    try:
        yield
    finally:
        for path, version in zip(paths, before, strict=True):
            if path.is_file() and _version(path) != version:
                _note(path, list_in_cache)


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.is_file() else None


def _lists(path: Path) -> tuple[Path, Path]:
    folder = path.resolve().parent
    return folder / OWN_FILES, default_cache_dir() / "digests" / "written" / digest_json(str(folder))


def _line(path: Path) -> bytes:
    return f"{digest_json([path.resolve().name, file_stamp(path)])}\n".encode()


def _is_own(path: Path) -> bool:
    lists = [file for file in _lists(path) if os.path.isfile(file)]  # noqa: PTH113 (the cache may be unreadable)
    return bool(lists) and _line(path) in b"".join(file.read_bytes() for file in lists)


def _note(path: Path, list_in_cache: bool) -> None:
    beside, in_cache = _lists(path)
    with suppress(OSError):  # Without the list, writing the file again needs the switch.
        if beside.is_symlink():
            beside.unlink()
        if list_in_cache:
            in_cache.parent.mkdir(parents=True, exist_ok=True)
            with in_cache.open("ab") as file:
                file.write((beside.read_bytes() if beside.exists() else b"") + _line(path))
            beside.unlink(missing_ok=True)
        elif not _is_own(path):
            with beside.open("ab") as file:
                file.write(_line(path))
