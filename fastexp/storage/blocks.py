"""Reading scattered rows of several arrays, in whole blocks wherever a batch keeps to a few."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.storage.reader import RowReader

ROWS_WORTH_A_BLOCK = 3


class BlockCache:
    """Rows `start` to `stop` of equally long arrays. It keeps the `capacity` blocks that were last asked for."""

    def __init__(self, arrays: Sequence[RowReader], start: int, stop: int, block_size: int, capacity: int) -> None:
        self._arguments = (arrays, start, stop, block_size, capacity)
        self._arrays, self._start, self._stop, self._block_size, self._capacity = self._arguments
        self._pools = [np.empty((capacity * block_size, *array.shape[1:]), array.dtype) for array in arrays]
        self._slots: dict[int, int] = {}  # by block, the least recently used first

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def take(self, indices: NDArray[np.int64]) -> list[NDArray[Any]]:
        """Those rows of each array, counted from `start`."""
        first, last = int(indices.min()), int(indices.max())
        if first < 0 or last >= self._stop - self._start:
            raise IndexError(f"Rows {first} to {last} are not all among the {self._stop - self._start}.")
        if last - first < 2 * len(indices):
            spans = (array.read(self._start + first, self._start + last + 1) for array in self._arrays)
            return [span.take(indices - first, axis=0) for span in spans]

        blocks, block_of_row, counts = np.unique(indices // self._block_size, return_inverse=True, return_counts=True)
        slots = self._find_slots(blocks.tolist(), counts.tolist())[block_of_row]
        rows = [
            pool.take(slots.clip(0) * self._block_size + indices % self._block_size, axis=0) for pool in self._pools
        ]
        if (uncached := slots < 0).any():
            starts = self._start + indices[uncached]
            for values, array in zip(rows, self._arrays, strict=True):
                values[uncached] = array.read_ranges(starts, starts + 1)
        return rows

    def _find_slots(self, blocks: list[int], counts: list[int]) -> NDArray[np.int64]:
        """Each block's place in the pools, or -1 where its rows are better read one by one."""
        for block in blocks:
            if block in self._slots:
                self._slots[block] = self._slots.pop(block)
        for block, count in zip(blocks, counts, strict=True):
            if block not in self._slots and count >= ROWS_WORTH_A_BLOCK and len(blocks) <= self._capacity:
                self._load(block)
        return np.array([self._slots.get(block, -1) for block in blocks])

    def _load(self, block: int) -> None:
        start = self._start + block * self._block_size
        values = [array.read(start, min(start + self._block_size, self._stop)) for array in self._arrays]
        slot = len(self._slots) if len(self._slots) < self._capacity else self._slots.pop(next(iter(self._slots)))
        for pool, rows in zip(self._pools, values, strict=True):
            pool[slot * self._block_size :][: len(rows)] = rows
        self._slots[block] = slot
