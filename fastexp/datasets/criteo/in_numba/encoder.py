"""Encoding raw rows as model inputs, for both preparation and prediction."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.criteo.rows import MISSING_DENSE, MISSING_INDEX, RawRows, Rows
from fastexp.datasets.criteo.settings import SEPARATE_MISSING_DENSE, Encoding
from fastexp.features import IdVocabulary
from fastexp.features.ids.counting import Words, transpose
from fastexp.kernels.jit import kernel


def encode(rows: RawRows, encoding: Encoding, vocabulary: IdVocabulary, day_minimum: int) -> Rows:
    """`vocabulary` is of the ids as `rows` has them, and is not used without `encoding.remap`."""
    keys = apply_modulus(rows.ids, encoding)
    if encoding.remap and len(keys):
        ids = vocabulary.transform(keys.T, np.uint32)
    else:
        ids = np.empty(keys.shape[::-1], np.uint32)
        transpose(np.ascontiguousarray(keys), ids)
    for column in range(len(keys)) if encoding.separate_missing else ():
        ids[are_missing(keys[column], rows.missing_ids, column, encoding), column] = MISSING_INDEX
    return Rows(rows.labels, encode_dense(rows.dense, encoding, day_minimum), ids)


def encode_dense(raw: NDArray[Any], encoding: Encoding, day_minimum: int) -> NDArray[np.float32]:
    transform, shift, are_floats = encoding.dense_transform, encoding.dense_shift(day_minimum), raw.dtype.kind == "f"
    if not are_floats and transform not in (None, "signed_log"):
        dense = np.empty(raw.shape, np.float32)
        _shift(raw.ravel(), shift, dense.ravel())
        np.log(dense, out=dense)  # torchrec uses NumPy's float32 log. Other logs differ in the last bit.
    else:
        values = np.empty(raw.shape)
        _fill(raw.ravel(), are_floats, values.ravel())
        if transform == "signed_log":
            values = np.copysign(np.log1p(np.abs(values)), values)
        elif transform is not None:
            np.log(np.maximum(np.add(values, shift, out=values), 1, out=values), out=values)
        dense = values.astype(np.float32)
    if encoding.separate_missing:
        dense[np.isnan(raw) if are_floats else raw == MISSING_DENSE] = SEPARATE_MISSING_DENSE
    return dense


def apply_modulus(ids: Words, encoding: Encoding) -> Words:
    return ids % np.uint32(encoding.id_modulus) if encoding.id_modulus else ids


def are_missing(ids: Words, missing_ids: Words, column: int, encoding: Encoding) -> NDArray[np.bool_]:
    return np.equal(ids, 0) if encoding.columns else np.not_equal(missing_ids & (1 << column), 0)


@kernel
def _shift(values: NDArray[np.int32], shift: int, shifted: NDArray[np.float32]) -> None:
    for k in range(len(values)):
        shifted[k] = max(np.float64(0 if values[k] == MISSING_DENSE else values[k]) + shift, 1.0)


@kernel
def _fill(values: NDArray[Any], are_floats: bool, filled: NDArray[np.float64]) -> None:
    for k in range(len(values)):
        is_missing = np.isnan(values[k]) if are_floats else values[k] == MISSING_DENSE
        filled[k] = 0.0 if is_missing else values[k] + 0.0  # Adding 0 turns -0 into 0.
