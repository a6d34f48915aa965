"""Encoding raw rows as model inputs, for both preparation and prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.criteo.in_numba import tables
from fastexp.datasets.criteo.in_numba.tables import Words
from fastexp.datasets.criteo.rows import FIRST_INDEX, MISSING_DENSE, MISSING_INDEX, UNKNOWN_INDEX, RawRows, Rows
from fastexp.datasets.criteo.settings import SEPARATE_MISSING_DENSE, Encoding
from fastexp.kernels.jit import kernel

# Collisions cost mispredicted branches, so tables that stay small anyway are left mostly empty.
SMALL_TABLE_KEYS, SMALL_TABLE_LOAD, LARGE_TABLE_LOAD = 1 << 14, 0.125, 0.5


class Encoder:
    """`vocabulary` holds each column's kept raw ids, in the order of their indices."""

    def __init__(self, encoding: Encoding, vocabulary: Sequence[Words]) -> None:
        self._encoding = encoding
        self._tables = [_index_table(ids) for ids in vocabulary]

    def encode(self, rows: RawRows, day_minimum: int) -> Rows:
        return Rows(rows.labels, self._dense(rows, day_minimum), self._ids(rows))

    def _dense(self, rows: RawRows, day_minimum: int) -> NDArray[np.float32]:
        transform, shift = self._encoding.dense_transform, self._encoding.dense_shift(day_minimum)
        are_floats = rows.dense.dtype.kind == "f"
        if not are_floats and transform not in (None, "signed_log"):
            dense = np.empty(rows.dense.shape, np.float32)
            _shift(rows.dense.ravel(), shift, dense.ravel())
            np.log(dense, out=dense)  # torchrec uses NumPy's float32 log. Other logs differ in the last bit.
        else:
            _fill(rows.dense.ravel(), are_floats, (values := np.empty(rows.dense.shape)).ravel())
            if transform == "signed_log":
                values = np.copysign(np.log1p(np.abs(values)), values)
            elif transform is not None:
                np.log(np.maximum(np.add(values, shift, out=values), 1, out=values), out=values)
            dense = values.astype(np.float32)
        if self._encoding.separate_missing:
            dense[np.isnan(rows.dense) if are_floats else rows.dense == MISSING_DENSE] = SEPARATE_MISSING_DENSE
        return dense

    def _ids(self, rows: RawRows) -> Words:
        keys = apply_modulus(rows.ids, self._encoding)
        columns = np.empty(keys.shape, np.uint32) if self._tables else np.ascontiguousarray(keys)
        for column, table in enumerate(self._tables):
            tables.look_up(table, keys[column], UNKNOWN_INDEX, columns[column])
            if self._encoding.separate_missing:
                columns[column, are_missing(keys[column], rows.missing_ids, column, self._encoding)] = MISSING_INDEX
        ids = np.empty(columns.shape[::-1], np.uint32)
        _transpose(columns, ids)
        return ids


def apply_modulus(ids: Words, encoding: Encoding) -> Words:
    return ids % np.uint32(encoding.id_modulus) if encoding.id_modulus else ids


def are_missing(ids: Words, missing_ids: Words, column: int, encoding: Encoding) -> NDArray[np.bool_]:
    return np.equal(ids, 0) if encoding.columns else np.not_equal(missing_ids & (1 << column), 0)


def _index_table(ids: Words) -> Words:
    load = SMALL_TABLE_LOAD if len(ids) < SMALL_TABLE_KEYS else LARGE_TABLE_LOAD
    table = np.zeros((tables.capacity_for(len(ids), load), 2), np.uint32)
    tables.insert(table, np.stack([ids, np.arange(FIRST_INDEX, FIRST_INDEX + len(ids), dtype=np.uint32)], axis=1))
    return table


@kernel
def _shift(values: NDArray[np.int32], shift: int, shifted: NDArray[np.float32]) -> None:
    for k in range(len(values)):
        shifted[k] = max(np.float64(0 if values[k] == MISSING_DENSE else values[k]) + shift, 1.0)


@kernel
def _fill(values: NDArray[Any], are_floats: bool, filled: NDArray[np.float64]) -> None:
    for k in range(len(values)):
        is_missing = np.isnan(values[k]) if are_floats else values[k] == MISSING_DENSE
        filled[k] = 0.0 if is_missing else values[k] + 0.0  # Adding 0 turns -0 into 0.


@kernel
def _transpose(columns: Words, rows: Words) -> None:
    for row in range(len(rows)):
        for column in range(len(columns)):
            rows[row, column] = columns[column, row]
