"""Reading scattered rows of several arrays, through a cache of whole blocks when a batch touches only a few."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.storage.reader import RowReader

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
