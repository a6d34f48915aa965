"""Reading the rows of a store's arrays straight from their chunk files."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.storage.bucket import BlockStore, BucketFiles, Place
from fastexp.support.errors import InputError

# A store's layout on disk: a Zarr v3 group of uncompressed arrays, each chunked along its rows only.
# So a chunk file is plain C-order rows, which can be read and written without zarr. The manifest is the root group's
# attribute "fastexp", since zarr warns about files that it does not know.

FORMAT = 1


@dataclass(frozen=True)
class ArrayLayout:
    shape: tuple[int, ...]
    dtype: str
    chunk_rows: int
    chunk_digests: tuple[str, ...]

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "ArrayLayout":
        return cls(tuple(entry["shape"]), entry["dtype"], entry["chunk_rows"], tuple(entry["chunk_digests"]))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes


def chunk_path(array_folder: Path, index: int, ndim: int) -> Path:
    return array_folder / ".".join(["c", str(index), *["0"] * (ndim - 1)])


# Reading parts of many files straight into their destination.
# Nothing is mapped, because mapped pages would count as the process's memory.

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

    def size(self, number: int) -> int:
        return self._path_of(number).stat().st_size

    def _open(self, number: int) -> FileIO:
        if len(self._files) == MAX_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        self._files[number] = FileIO(self._path_of(number))
        return self._files[number]

    def _close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def files_of(path_of: Callable[[int], Path], blocks: BlockStore | None) -> Any:
    return BucketFiles(blocks, path_of) if blocks else OpenFiles(path_of)


# Reading rows from chunk files straight into their destination.


class RowReader:
    """Reads the rows of one stored array from disk, as `store[name]` returns it.

    It holds no data. It may be forked or pickled, but not shared by threads.

    Args:
        folder: The folder of the array's chunk files.
        layout: The array's shape, dtype and chunking, from the store's manifest.
        blocks: For a store in a bucket, its cache.

    Attributes:
        shape: (rows, ...) of the whole array.
        dtype: Its NumPy dtype.
    """

    def __init__(self, folder: Path, layout: ArrayLayout, blocks: BlockStore | None = None) -> None:
        self.shape = layout.shape
        self.dtype = np.dtype(layout.dtype)
        self._folder = folder
        self._layout = layout
        self._row_bytes = layout.row_bytes
        self._blocks = blocks
        self._files = files_of(partial(chunk_path, folder, ndim=len(layout.shape)), blocks)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._layout, self._blocks)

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

    def places(self, starts: Iterable[int], stops: Iterable[int]) -> Iterator[Place]:
        """Yield the blocks of a store in a bucket that `read_ranges` would need for `starts` and `stops`."""
        chunk_rows = self._layout.chunk_rows
        for start, stop in zip(map(int, starts), map(int, stops), strict=True):
            while start < stop and self._row_bytes:
                chunk, row = divmod(start, chunk_rows)
                count = min(stop - start, chunk_rows - row)
                yield from self._files.places(chunk, row * self._row_bytes, count * self._row_bytes)
                start += count


# Reading scattered rows of several arrays, through a cache of whole blocks when a batch touches only a few.

ROWS_WORTH_A_BLOCK = 3
ABSENT = -1


class BlockCache:
    """An LRU cache of `capacity` blocks, over the rows `start:stop` of equally long arrays."""

    def __init__(self, arrays: Sequence[RowReader], start: int, stop: int, block_size: int, capacity: int) -> None:
        self._arguments = (arrays, start, stop, block_size, capacity)
        self._arrays, self._start, self._stop, self._block_size, self._capacity = self._arguments
        self._pools = [np.empty((capacity * block_size, *array.shape[1:]), array.dtype) for array in arrays]
        self._slots = np.full(-(-(stop - start) // block_size), ABSENT, np.int32)  # by block
        self._last_used, self._n_takes = np.zeros(capacity, np.int64), 0  # by slot
        self._announced: dict[int, None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def take(self, indices: NDArray[np.int64]) -> list[NDArray[Any]]:
        """Return the rows at `indices`, counted from `start`, of each array."""
        indices = indices.astype(np.int64, copy=False)
        if indices.view(np.uint64).max() >= self._stop - self._start:  # As uint64, a negative index is too large.
            raise IndexError(f"Indices {indices.min()} to {indices.max()} must be in [0, {self._stop - self._start}).")
        blocks, places = np.divmod(indices, self._block_size)
        slots, self._n_takes = self._slots.take(blocks), self._n_takes + 1
        if slots.min() != ABSENT:
            return self._from_pools(slots, places)
        first, last = int(indices.min()), int(indices.max())
        if last - first < 2 * len(indices):
            spans = (array.read(self._start + first, self._start + last + 1) for array in self._arrays)
            return [span.take(indices - first, axis=0) for span in spans]

        self._last_used[slots[slots != ABSENT]] = self._n_takes
        distinct, counts = np.unique(blocks, return_counts=True)
        if len(distinct) <= self._capacity:
            for block in distinct[(counts >= ROWS_WORTH_A_BLOCK) & (self._slots[distinct] == ABSENT)].tolist():
                self._load(block)
        uncached = (slots := self._slots.take(blocks)) == ABSENT
        rows, starts = self._from_pools(slots.clip(0), places), self._start + indices[uncached]
        if len(starts):
            for values, array in zip(rows, self._arrays, strict=True):
                values[uncached] = array.take(starts)
        return rows

    def places(self, indices: NDArray[np.int64]) -> list[Place]:
        """Return what `take` will need of a store in a bucket, when it is given the batches in this order."""
        first, last, size = int(indices.min()), int(indices.max()), self._block_size
        starts, stops = np.array([first]), np.array([last + 1])
        if last - first >= 2 * len(indices):  # Whole blocks are read, and stay in memory for a while.
            new = [block for block in np.unique(indices // size).tolist() if block not in self._announced]
            self._announced |= dict.fromkeys(new)
            for block in list(self._announced)[: -self._capacity]:
                del self._announced[block]
            starts = np.array(new, np.int64) * size
            stops = np.minimum(starts + size, self._stop - self._start)
        return [place for array in self._arrays for place in array.places(self._start + starts, self._start + stops)]

    def _from_pools(self, slots: NDArray[np.int32], places: NDArray[np.int64]) -> list[NDArray[Any]]:
        self._last_used[slots] = self._n_takes
        places += slots * self._block_size
        return [pool.take(places, axis=0) for pool in self._pools]

    def _load(self, block: int) -> None:
        """Load a block into the least recently used slot."""
        start, slot = self._start + block * self._block_size, int(self._last_used.argmin())
        values = [array.read(start, min(start + self._block_size, self._stop)) for array in self._arrays]
        self._slots[self._slots == slot] = ABSENT
        for pool, rows in zip(self._pools, values, strict=True):
            pool[slot * self._block_size :][: len(rows)] = rows
        self._slots[block], self._last_used[slot] = slot, self._n_takes
