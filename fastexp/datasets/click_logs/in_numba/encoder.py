"""Encoding raw rows as model inputs, for both preparation and prediction."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastexp.datasets.click_logs.bags import padded
from fastexp.datasets.click_logs.blocks import read_blocks
from fastexp.datasets.click_logs.in_numba.parser import parse, parse_hex
from fastexp.datasets.click_logs.settings import (
    FIRST_INDEX,
    MISSING_DENSE,
    MISSING_INDEX,
    PADDING,
    SEPARATE_MISSING_DENSE,
    UNKNOWN_INDEX,
    BagSizes,
    Encoding,
    Leniency,
    RawRows,
    Rows,
    Tally,
    slots_of,
)
from fastexp.datasets.click_logs.sources import Source
from fastexp.features import IdVocabulary
from fastexp.features.ids.counting import Words, transpose
from fastexp.features.ids.strings import unpack
from fastexp.kernels.jit import kernel
from fastexp.support.errors import InputError, listing
from fastexp.support.terminal import log


def encode(
    rows: RawRows, encoding: Encoding, vocabulary: IdVocabulary, day_minimum: int, bag_sizes: BagSizes = ()
) -> Rows:
    # `vocabulary` is of the ids as `rows` has them, and is not used without `encoding.remap`.
    dense = encode_dense(rows.dense, encoding, day_minimum)
    if bag_sizes:
        return Rows(rows.labels, dense, _encode_bags(rows, encoding, vocabulary, bag_sizes))
    keys = apply_modulus(rows.ids, encoding)
    if encoding.remap and len(keys):
        ids = vocabulary.transform(keys.T, np.uint32)
    else:
        ids = np.empty(keys.shape[::-1], np.uint32)
        transpose(np.ascontiguousarray(keys), ids)
    for column in range(len(keys)) if encoding.separate_missing else ():
        ids[are_missing(keys[column], rows.missing_ids, column, encoding), column] = MISSING_INDEX
    return Rows(rows.labels, dense, ids)


def _encode_bags(rows: RawRows, encoding: Encoding, vocabulary: IdVocabulary, bag_sizes: BagSizes) -> Words:
    by_slot, ids = [], np.empty((len(rows.labels), sum(bag_sizes)), np.uint32)
    for column, (own, size) in enumerate(zip(slots_of(rows.bag_sizes), bag_sizes, strict=True)):
        slots = Slots(rows.ids[own], rows.missing_ids, column, encoding)
        by_slot.append(slots.indices(partial(vocabulary._look_up, column), size))
    transpose(np.vstack(by_slot), ids)
    return ids


class Slots(NamedTuple):
    """One column's raw ids in some rows, as (slots, rows)."""

    ids: Words
    missing_ids: Words
    column: int
    encoding: Encoding

    def _kinds(self) -> tuple[Any, Any]:
        """Return which slots are missing ids with an index of their own, and which have a place in the vocabulary."""
        is_missing = np.zeros(self.ids.shape, bool)
        if self.encoding.separate_missing:
            is_missing |= are_missing(self.ids, self.missing_ids, self.column, self.encoding)
        return is_missing, ~is_missing & (self.ids != PADDING) if self.encoding.columns else ~is_missing

    def keys(self) -> Words:
        """Return the ids to count, row after row."""
        return apply_modulus(self.ids.T[self._kinds()[1].T], self.encoding)

    def indices(self, look_up: Callable[[Words], Words], n_slots: int) -> Words:
        """Return the indices, padded to (n_slots, rows)."""
        (is_missing, is_key), indices = self._kinds(), np.full((n_slots, self.ids.shape[1]), PADDING, np.uint32)
        own, keys = indices[: len(self.ids)], apply_modulus(self.ids[is_key], self.encoding)
        own[is_key] = look_up(keys) if self.encoding.remap else keys
        own[is_missing] = MISSING_INDEX
        return indices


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


# Encoding a new file as the training rows were, for prediction. No row is skipped, so that the scores line up.


def encode_file(
    source: Source, encoding: Encoding, kept_ids: NDArray[Any], table_sizes: NDArray[np.int64], tally: Tally
) -> Iterator[tuple[Rows, BagSizes]]:
    # `kept_ids` is the store's `vocabulary/ids`.
    source = replace(source, places=(None, *source.places[1:]))  # Labels may be placeholders.
    ids, bounds = unpack(kept_ids) if encoding.columns else kept_ids, [0, *(table_sizes - FIRST_INDEX).cumsum()]
    vocabulary = IdVocabulary([ids[a:b] for a, b in pairwise(bounds)])
    if encoding.columns:
        return _encode_table(source, encoding, vocabulary, tally)
    return _encode_criteos(source, encoding, vocabulary, table_sizes, tally)


def _encode_criteos(
    source: Source, encoding: Encoding, vocabulary: IdVocabulary, table_sizes: NDArray[np.int64], tally: Tally
) -> Iterator[tuple[Rows, BagSizes]]:
    if source.is_transformed != (encoding.dense_transform is None) and not encoding.against_guess:
        forms = ["raw", "already transformed"]
        raise InputError(
            f"{source.path} has {forms[source.is_transformed]} dense values, but the model was trained on files "
            f"with {forms[not source.is_transformed]} ones."
        )
    whole, start = Tally(), 0
    with ThreadPoolExecutor(1) as pool:
        if encoding.dense_transform == "torchrec":  # This transform needs the file's minimum first.
            for _ in parse(source, Leniency(), whole, pool, 2):
                pass
        for raw in parse(source, Leniency(), tally, pool, 2):
            rows = encode(raw, encoding, vocabulary, whole.minimum, raw.bag_sizes)
            tables = np.repeat(np.arange(len(table_sizes)), raw.bag_sizes or 1)
            if (is_outside := rows.ids >= table_sizes[tables]).any():
                row, slot = np.argwhere(is_outside)[0]
                raise InputError(
                    f"{source.path}, row {start + row + 1}, C{tables[slot] + 1}: the id {rows.ids[row, slot]} is "
                    "outside the embedding table. The model was trained with dataset.remap=false and no "
                    "dataset.id_modulus."
                )
            start += len(rows.labels)
            yield rows, raw.bag_sizes
    if source.is_trimmed and tally.blank:
        raise InputError(
            f"{source.path} has lost its trailing tabs, so a blank line may be a row. Remove any such line."
        )


def _encode_table(
    source: Source, encoding: Encoding, vocabulary: IdVocabulary, tally: Tally
) -> Iterator[tuple[Rows, BagSizes]]:
    names = source.columns.categorical
    has_new, has_known = np.zeros((2, len(names)), bool)
    for read in read_blocks(source, Leniency(), parse_hex):
        labels, dense, columns, own = read()
        tally.add(own)
        if not own.rows:
            continue
        slots = [np.zeros((own.rows, 0), np.uint32)]
        for k, (name, column) in enumerate(zip(names, columns, strict=True)):
            has_bags = name in (source.columns.multi_hot or ())
            texts = column.flatten() if has_bags else column.cast("large_string")
            ids = vocabulary._look_up(k, texts, name)
            is_empty = np.asarray(pc.equal(pc.utf8_trim_whitespace(texts), ""))
            has_new[k] |= (ids[~is_empty] == UNKNOWN_INDEX).any()
            has_known[k] |= (ids[~is_empty] != UNKNOWN_INDEX).any()
            if encoding.separate_missing:
                ids[is_empty] = MISSING_INDEX
            slots.append(padded(column, ids) if has_bags else ids[:, None])
        encoded = encode_dense(dense.T.astype(np.float32, order="C"), encoding, 0)
        yield Rows(labels, encoded, np.hstack(slots)), tuple(own.bag_sizes)
    is_unknown = has_new & ~has_known & (np.array(vocabulary.table_sizes) > FIRST_INDEX + 1)
    if is_unknown.any():
        shown = listing([names[k] for k in np.flatnonzero(is_unknown)])
        log.warning(f"The model knows none of this file's ids in {shown}. Are they spelled as in training?")
