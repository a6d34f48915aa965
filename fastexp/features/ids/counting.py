"""Counting 32-bit ids and looking them up, in compiled hash tables.

A table is a (2^k, 2) array of keys and values, probed linearly. The value 0 marks an empty slot, and a key lies
beside its value, so that a look-up misses the cache once at most.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.kernels.jit import kernel, prefetch

Words = NDArray[np.uint32]
KEY, VALUE = 0, 1
MAX_COUNT = 2**32 - 1
GOLDEN = 0x9E3779B9
MAX_LOAD, TILE_ROWS = 0.7, 128
# Collisions cost mispredicted branches, so tables that stay small anyway are left mostly empty.
SMALL_TABLE_KEYS, SMALL_TABLE_LOAD, LARGE_TABLE_LOAD = 1 << 14, 0.125, 0.5
CACHED_SLOTS, AHEAD = 1 << 12, 32  # In tables with more slots, each key's slot is prefetched AHEAD keys early.


class Counts:
    """Counts the ids of one column, in memory that grows only with the number of distinct ones."""

    def __init__(self) -> None:
        self.n_distinct = 0
        self._table = np.zeros((1, 2), np.uint32)
        self._appearances: list[Words] = []

    def add(self, ids: Words) -> None:
        capacity = _capacity_for(self.n_distinct + len(ids), MAX_LOAD)
        if capacity > len(self._table):
            smaller, self._table = self._table, np.zeros((capacity, 2), np.uint32)
            _insert(self._table, smaller)
            del smaller
        new = np.empty(len(ids), np.uint32)
        n_new = _count(self._table, ids, new)
        if n_new:
            self._appearances.append(new[:n_new].copy())
            self.n_distinct += n_new

    def take_frequent(self, threshold: int) -> tuple[Words, Words]:
        """Return the ids that occur that often, in order of first appearance, and their counts. Forget all of them."""
        kept = [np.empty((2, 0), np.uint32)]
        for ids in self._appearances:
            counts = np.empty_like(ids)
            look_up(self._table, ids, 0, counts)
            kept.append(np.stack([ids, counts])[:, counts >= threshold])
        self._table, self._appearances = np.zeros((1, 2), np.uint32), []
        ids, counts = np.concatenate(kept, axis=1)
        return ids, counts


def index_table(ids: Words, first_index: int) -> Words:
    """Return a table for `look_up` that numbers the ids."""
    load = SMALL_TABLE_LOAD if len(ids) < SMALL_TABLE_KEYS else LARGE_TABLE_LOAD
    table = np.zeros((_capacity_for(len(ids), load), 2), np.uint32)
    _insert(table, np.stack([ids, np.arange(first_index, first_index + len(ids), dtype=np.uint32)], axis=1))
    return table


def _capacity_for(n_keys: int, load: float) -> int:
    """Return a power-of-two capacity that leaves at least one empty slot, so that every probe terminates."""
    return 1 << min(int(n_keys / load + 1).bit_length(), 32)


@kernel
def _home(table: Words, key: Any) -> Any:
    return (u64(key) * u64(GOLDEN) & u64(0xFFFFFFFF)) >> u64(32 - trailing_zeros(len(table)))


@kernel
def _slot(table: Words, key: Any) -> Any:
    """Return the key's slot, or the empty one where it belongs. One well-predicted branch tests for both."""
    slot = _home(table, key)
    while min(table[slot, KEY] ^ key, table[slot, VALUE]) != 0:
        slot = (slot + u64(1)) & u64(len(table) - 1)
    return slot


@kernel
def _expect(table: Words, keys: Words, k: int) -> None:
    if len(table) > CACHED_SLOTS:
        prefetch(table, _home(table, keys[u64(min(k + AHEAD, len(keys) - 1))]))


@kernel
def _count(table: Words, keys: Words, new_keys: Words) -> int:
    """Add 1 to each key's value. Write the keys that were absent to `new_keys` in order, and return their number."""
    n_new = 0
    for k, key in enumerate(keys):
        _expect(table, keys, k)
        slot = _slot(table, key)
        seen = table[slot, VALUE]
        if seen == 0:
            table[slot, KEY] = new_keys[n_new] = key
            n_new += 1
        table[slot, VALUE] = seen + (seen != MAX_COUNT)
    return n_new


@kernel
def _insert(table: Words, entries: Words) -> None:
    """Insert (n, 2) keys and values, skipping empty slots, so that `entries` may be another table."""
    for k in range(len(entries)):
        if entries[k, VALUE] != 0:
            slot = _slot(table, entries[k, KEY])
            table[slot, KEY], table[slot, VALUE] = entries[k, KEY], entries[k, VALUE]


@kernel
def look_up(table: Words, keys: Words, least: int, values: Words) -> None:
    """Write each key's value to `values`, or `least` if it is absent. No stored value may be below `least`."""
    for k in range(len(keys)):
        _expect(table, keys, k)
        values[k] = max(table[_slot(table, keys[k]), VALUE], least)


@kernel
def transpose(columns: Words, rows: Words) -> None:
    for start in range(0, len(rows), TILE_ROWS):
        tile = rows[start : start + TILE_ROWS]
        for column in range(len(columns)):
            values = columns[column, start : start + TILE_ROWS]
            for row in range(len(tile)):
                tile[row, column] = values[row]
