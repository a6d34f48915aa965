"""Reading rows from chunk files straight into their destination."""

import os
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.storage.layout import ArrayLayout, chunk_path
from fastexp.support.errors import InputError

MAX_OPEN_FILES = 32


class RowReader:
    """Holds no data, and may be forked or pickled, but not shared by threads.

    It reads rather than maps, because mapped pages would count as the process's memory.
    """

    def __init__(self, folder: Path, layout: ArrayLayout) -> None:
        self.shape = layout.shape
        self.dtype = np.dtype(layout.dtype)
        self._folder = folder
        self._layout = layout
        self._row_bytes = layout.row_bytes
        self._files: dict[int, FileIO] = {}
        self._pid = os.getpid()

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._layout)

    def __del__(self) -> None:
        self._close_files()

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stop = len(self) if stop is None else stop
        return self.read_ranges(np.array([start]), np.array([stop]))

    def read_ranges(self, starts: NDArray[np.integer], stops: NDArray[np.integer]) -> NDArray[Any]:
        """The rows starts[k]:stops[k] of every k, joined."""
        if len(starts) and (starts.min() < 0 or stops.max() > len(self) or (stops < starts).any()):
            raise IndexError(f"Rows out of range: {self._folder} has {len(self)}.")
        if self._pid != os.getpid():  # A fork shares each open file's position with its parent.
            self._close_files()
            self._pid = os.getpid()
        rows = np.empty((int((stops - starts).sum()), *self.shape[1:]), self.dtype)
        free = rows.reshape(-1).view(np.uint8).data
        chunk_rows = self._layout.chunk_rows
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            while start < stop:
                chunk, row = divmod(start, chunk_rows)
                count = min(stop - start, chunk_rows - row)
                n_bytes = count * self._row_bytes
                file = self._open(chunk)
                file.seek(row * self._row_bytes)
                if file.readinto(free[:n_bytes]) != n_bytes:
                    raise InputError(f"The store is damaged: {file.name} was cut short while it was in use.")
                free, start = free[n_bytes:], start + count
        return rows

    def _open(self, chunk: int) -> FileIO:
        if chunk not in self._files:
            if len(self._files) == MAX_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            self._files[chunk] = FileIO(chunk_path(self._folder, chunk, len(self.shape)))
        return self._files[chunk]

    def _close_files(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
