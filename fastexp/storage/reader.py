"""Reading rows from chunk files straight into their destination."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.storage.layout import ArrayLayout, chunk_path
from fastexp.storage.open_files import OpenFiles


class RowReader:
    """Reads the rows of one stored array from disk, as `store[name]` returns it.

    It holds no data. It may be forked or pickled, but not shared by threads.

    Args:
        folder: The folder of the array's chunk files.
        layout: The array's shape, dtype and chunking, from the store's manifest.

    Attributes:
        shape: (rows, ...) of the whole array.
        dtype: Its NumPy dtype.
    """

    def __init__(self, folder: Path, layout: ArrayLayout) -> None:
        self.shape = layout.shape
        self.dtype = np.dtype(layout.dtype)
        self._folder = folder
        self._layout = layout
        self._row_bytes = layout.row_bytes
        self._files = OpenFiles(partial(chunk_path, folder, ndim=len(layout.shape)))

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._layout)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return the rows `start:stop` as a new array of shape (stop - start, ...). The default is all rows."""
        stop = len(self) if stop is None else stop
        return self.read_ranges(np.array([start]), np.array([stop]))

    def take(self, indices: NDArray[np.integer]) -> NDArray[Any]:
        """Return the rows at `indices`, of shape (N,), as an array of shape (N, ...)."""
        return self.read_ranges(indices, indices + 1)

    def read_ranges(self, starts: NDArray[np.integer], stops: NDArray[np.integer]) -> NDArray[Any]:
        """Return the rows `starts[k]:stops[k]` of every k, concatenated. Both arguments have shape (N,)."""
        if len(starts) and (starts.min() < 0 or stops.max() > len(self) or (stops < starts).any()):
            raise IndexError(f"Rows out of range: {self._folder} has {len(self)} rows.")
        rows = np.empty((int((stops - starts).sum()), *self.shape[1:]), self.dtype)
        free = rows.reshape(-1).view(np.uint8).data
        chunk_rows = self._layout.chunk_rows
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            while start < stop:
                chunk, row = divmod(start, chunk_rows)
                count = min(stop - start, chunk_rows - row)
                n_bytes = count * self._row_bytes
                self._files.read(chunk, row * self._row_bytes, [free[:n_bytes]], n_bytes)
                free, start = free[n_bytes:], start + count
        return rows
