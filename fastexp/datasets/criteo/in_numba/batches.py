"""Converting Parquet's usual columns straight from Arrow's buffers: integers, and ids as hex strings.

A batch with anything else in it, or with any fault, is left to `inputs/arrays.py`, which names the fault.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.datasets.criteo.in_numba.fields import INVALID, Text, hex_id, hex_word
from fastexp.datasets.criteo.inputs.arrays import ArrayLayout, checked_rows, parquet_batches, table_of
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.rows import (
    FIRST_DENSE,
    FIRST_ID,
    LABEL,
    MAX_DENSE,
    MISSING_DENSE,
    N_DENSE,
    N_FIELDS,
    N_IDS,
    Leniency,
    RawRows,
    Tally,
)
from fastexp.datasets.parallel import ordered_map
from fastexp.kernels.jit import kernel, word_at

BATCH_ROWS = 30_000
"""No power of two, at which a column's values would all fall into the same sets of the cache."""
NO_ID = -1
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}

Integers = NDArray[np.int64]
Bits = NDArray[np.uint8]


def parse_parquet(source: Source, leniency: Leniency, tally: Tally, pool: Executor, ahead: int) -> Iterator[RawRows]:
    layout, start = source.layout, 0
    assert isinstance(layout, ArrayLayout)
    batches = parquet_batches(source.path, layout.roles, BATCH_ROWS, in_parallel=True)
    for columns, rows, minimum in ordered_map(pool, partial(_convert, layout=layout), batches, ahead):
        if rows is None:
            yield from checked_rows(
                table_of(columns, source.path, layout), start, source.paths, layout, leniency, tally
            )
        else:
            tally.rows, tally.minimum = tally.rows + len(rows.labels), min(tally.minimum, minimum)
            yield rows
        start += len(columns[FIRST_DENSE])


def _convert(columns: dict[int, Any], layout: ArrayLayout) -> tuple[dict[int, Any], RawRows | None, int]:
    n, minimum = len(columns[FIRST_DENSE]), MAX_DENSE
    if layout.transformed or len(columns) < N_FIELDS or not n or columns[LABEL].null_count:
        return columns, None, 0
    labels, dense = np.empty(n, np.int32), np.empty((N_DENSE, n), np.int32)
    ids, missing = np.empty((N_IDS, n), np.uint32), np.zeros(n, np.uint32)
    for role, column in columns.items():
        if role >= FIRST_ID:
            is_valid = _ids(column, role - FIRST_ID, ids[role - FIRST_ID], missing)
        elif is_valid := str(column.type) in INTEGERS:
            out = labels if role == LABEL else dense[role - FIRST_DENSE]
            low, high = _copy_numbers(_values(column), _presence(column), out)
            is_valid = (low >= 0 and high <= 1) if role == LABEL else (low >= -MAX_DENSE and high <= MAX_DENSE)
            minimum = minimum if role == LABEL else min(minimum, low)
        if not is_valid:
            return columns, None, 0
    return columns, RawRows(labels.astype(np.int8), np.ascontiguousarray(dense.T), ids, missing), minimum


def _ids(column: Any, bit: int, ids: NDArray[np.uint32], missing: NDArray[np.uint32]) -> bool:
    """Fill `ids`, and that bit of `missing`. Returns whether all are valid."""
    words = getattr(column, "dictionary", column)
    if str(words.type) in INTEGERS:
        values = _values(words).astype(np.int64)
        if values.min(initial=0) < -(2**31) or values.max(initial=0) >= 2**32:
            return False
        values &= 2**32 - 1
    elif str(words.type) in OFFSETS:
        _, offsets, text = words.buffers()
        offsets = np.frombuffer(offsets, OFFSETS[str(words.type)])[words.offset : words.offset + len(words) + 1]
        if not _parse_ids(np.frombuffer(text or b"", np.uint8), offsets, values := np.empty(len(words), np.int64)):
            return False
    else:
        return False
    if words is column:
        _copy_ids(values, None, _presence(column), bit, ids, missing)
        return True
    return not words.null_count and _copy_ids(values, _values(column.indices), _presence(column), bit, ids, missing)


def _values(column: Any) -> NDArray[Any]:
    """Under a null, they hold anything."""
    return np.frombuffer(column.buffers()[1], str(column.type))[column.offset : column.offset + len(column)]


def _presence(column: Any) -> Bits:
    """1 for each value that is not null."""
    if not column.null_count:
        return np.ones(len(column), np.uint8)
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return bits[column.offset : column.offset + len(column)]


@kernel
def _copy_numbers(values: NDArray[Any], is_present: Bits, out: NDArray[np.int32]) -> tuple[int, int]:
    """Return the least and the greatest, with nulls counted as 0."""
    low, high = MAX_DENSE, -MAX_DENSE
    for k in range(len(out)):
        value = int(values[k]) * is_present[k]
        out[k] = value if is_present[k] else MISSING_DENSE
        low, high = min(low, value), max(high, value)
    return low, high


@kernel
def _parse_ids(text: Text, offsets: NDArray[Any], values: Integers) -> bool:
    are_valid = True
    for k in range(len(values)):
        first, stop = u64(offsets[k]), u64(offsets[k + 1])
        if stop - first == u64(8):
            values[k], is_valid = hex_word(word_at(text, first))
            are_valid &= is_valid
        else:
            values[k] = NO_ID if first == stop else hex_id(text, first, stop)
            are_valid &= values[k] != INVALID
    return are_valid


@kernel
def _copy_ids(
    values: Integers, places: Any, is_present: Bits, bit: int, ids: NDArray[np.uint32], missing: NDArray[np.uint32]
) -> bool:
    """With `places`, the values are a dictionary. Returns whether all places lie in it."""
    if not len(values):
        return False
    are_valid = True
    for k in range(len(ids)):
        place = u64(k if places is None else places[k] * is_present[k])
        are_valid &= bool(place < u64(len(values)))
        value = values[min(place, u64(len(values) - 1))]
        is_missing = (value == NO_ID) | (is_present[k] == 0)
        ids[k] = value * (not is_missing)
        missing[k] |= is_missing << bit
    return are_valid
