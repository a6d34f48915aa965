"""Reading parts of many files straight into their destination.

Nothing is mapped, because mapped pages would count as the process's memory.
"""

import os
from collections.abc import Callable, Sequence
from io import FileIO
from pathlib import Path
from typing import Any

from fastexp.support.errors import InputError

MAX_OPEN_FILES = 64
MAX_BUFFERS = 1024  # IOV_MAX: the most buffers that one `preadv` fills on Linux and macOS


class OpenFiles:
    """A bounded cache of open files, by number. It may be forked, but not shared by threads."""

    def __init__(self, path_of: Callable[[int], Path]) -> None:
        self._path_of = path_of
        self._files: dict[int, FileIO] = {}
        self._pid = os.getpid()

    def __del__(self) -> None:
        self._close()

    def read(self, number: int, offset: int, buffers: Sequence[Any], n_bytes: int) -> None:
        """Read `n_bytes` from `offset` of file `number` into `buffers` in turn. Each buffer must be contiguous."""
        file = self._files.get(number) or self._open(number)
        if hasattr(os, "preadv") and len(buffers) <= MAX_BUFFERS:
            n_read = os.preadv(file.fileno(), buffers, offset)
        else:
            if self._pid != os.getpid():  # A fork shares each open file's position with its parent.
                self._close()
                self._pid, file = os.getpid(), self._open(number)
            file.seek(offset)
            n_read = sum(file.readinto(buffer) or 0 for buffer in buffers)
        if n_read != n_bytes:
            raise InputError(f"The store is damaged: {file.name} was cut short while it was in use.")

    def _open(self, number: int) -> FileIO:
        if len(self._files) == MAX_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        self._files[number] = FileIO(self._path_of(number))
        return self._files[number]

    def _close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
