"""Reading every source but Criteo's own text, through Arrow, as checked labels, dense values and ids."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastexp.datasets.click_logs.bags import as_bags, bag_size, read_npz
from fastexp.datasets.click_logs.settings import (
    BAD_ID,
    FIRST_DENSE,
    LABEL,
    MAX_DENSE,
    MAX_LOG,
    NO_ID,
    NO_LABEL,
    REPAIR,
    Leniency,
    Tally,
)
from fastexp.datasets.click_logs.sources import Source, open_npy
from fastexp.features.ids.strings import Strings, as_strings
from fastexp.formats.cells import Block, Reader, as_numbers, as_texts, describe_misfit, places_of
from fastexp.formats.text import Observer
from fastexp.support.errors import InputError, listing

NPY_ROWS = GUESSED_ROWS = 1 << 14
MAX_FLOAT32 = float(np.finfo(np.float32).max)

HexParser = Callable[[Strings], NDArray[np.int64]]
"""Returns each id's value, NO_ID for an empty one, or BAD_ID."""


class CheckedRows(NamedTuple):
    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[np.float64]  # (n_dense, n), NaN where missing
    ids: list[
        Any
    ]  # For each column, Arrow's strings or `Bags`; or Criteo's as a `HexParser` returns them, (n,) or (n, slots).
    tally: Tally


def read_blocks(
    source: Source, leniency: Leniency, parse_hex: HexParser, observe: Observer = len
) -> Iterator[Callable[[], CheckedRows]]:
    """Yield a function for each block of rows, which does most of the work and may run on any thread."""
    return (partial(_checked, cut, source, leniency, parse_hex) for cut in _cuts(source, source.places, observe))


def seem_transformed(sources: Sequence[Source]) -> bool:
    """Guess from the first rows: logarithms and normalised values have fractions, and are small."""
    parts, n_rows = [np.zeros((len(sources[0].columns.dense), 0))], 0
    for source in sources:
        places = source.places[FIRST_DENSE : FIRST_DENSE + len(source.columns.dense)]
        for cut in _cuts(source, places, len):
            columns = zip(cut().columns[: len(places)], source.columns.dense, strict=True)
            parts.append(
                np.stack([as_numbers(x, source.decimal_comma, f"{source.path}, column {name}") for x, name in columns])
            )
            n_rows += parts[-1].shape[1]
            if n_rows >= GUESSED_ROWS:
                break
        if n_rows >= GUESSED_ROWS:
            break
    dense = np.hstack(parts)[:, :GUESSED_ROWS]
    return bool((dense > np.floor(dense)).any() and not (dense[np.isfinite(dense)] > MAX_LOG).any())


def _cuts(source: Source, wanted: Sequence[int | None], observe: Observer) -> Iterator[Callable[[], Block]]:
    # The blocks have the wanted columns that exist, and then those that declare the splits.
    places = [place for place in wanted if place is not None]
    if len(source.paths) > 1:
        starts = range(0, len(open_npy(source.path)), NPY_ROWS)
        bags = read_npz(source.paths[-1], starts.stop, NPY_ROWS) if source.has_bags else [None] * len(starts)
        return (partial(_npy_block, source, places, *block) for block in zip(starts, bags, strict=True))
    places += source.split_columns.places if source.split_columns else ()
    numeric = {place for place in source.places[: FIRST_DENSE + len(source.columns.dense)] if place is not None}
    # Without a label, a row may have no value at all, and it still needs its prediction.
    lists = {source.places[source.columns.names.index(name)] or 0 for name in source.columns.multi_hot or ()}
    return Reader(source.table, places, numeric, source.decimal_comma, not source.is_labelled, lists).blocks(observe)


def _npy_block(source: Source, places: Sequence[int], start: int, bags: list[Any] | None) -> Block:
    # Map the files again for each block, since pages that stay mapped count towards the process's memory.
    labels, dense = (open_npy(path)[start : start + NPY_ROWS] for path in source.paths[:2])
    ids = bags or [pa.array(column.copy()) for column in open_npy(source.paths[2])[start : start + NPY_ROWS].T]
    dense = np.nan_to_num(dense.T, nan=np.inf, posinf=np.inf, neginf=np.inf)
    columns = [*(pa.array(column.copy()) for column in (labels.ravel(), *dense)), *ids]
    return Block([columns[place] for place in places], range(start + 1, start + len(labels) + 1))


def _of_own_split(block: Block, source: Source) -> Block:
    """Keep the rows that the table declares for the source's split. Faults of the file count under training."""
    if source.split_columns is None:
        return block
    places = source.split_columns.places
    cells = (as_texts(x, source.table, place) for x, place in zip(block.columns[-len(places) :], places, strict=True))
    is_own = np.array(source.split_columns.splits(list(zip(*cells, strict=True)), block.numbers), str) == source.split
    columns = [column.filter(is_own) for column in block.columns[: -len(places)]]
    own = Block(columns, np.asarray(block.numbers)[is_own].tolist())
    return own._replace(n_blank=block.n_blank, misfits=block.misfits) if source.split == "train" else own


def _checked(cut: Callable[[], Block], source: Source, leniency: Leniency, parse_hex: HexParser) -> CheckedRows:
    block = _of_own_split(cut(), source)
    columns: list[Any] = block.columns if source.is_labelled else [None, *block.columns]
    first_id, where = FIRST_DENSE + len(source.columns.dense), f"{source.table.path}, column"
    values = np.empty((first_id, len(block.numbers)))
    values[LABEL] = NO_LABEL
    faults = {}  # The bad rows of each column that has any.
    for role in range(LABEL if source.is_labelled else FIRST_DENSE, first_id):
        values[role] = as_numbers(columns[role], source.decimal_comma, f"{where} {source.columns.names[role]}")
        if role == LABEL and leniency.empty_label_is_zero:
            values[LABEL, np.isnan(values[LABEL])] = 0
        if role == LABEL or columns[role].type != pa.int32() or np.fmin.reduce(values[role], initial=0) < -MAX_DENSE:
            faults[role] = _are_bad(values[role], role, source)
    ids: list[Any] = []
    for role, name in enumerate(source.columns.categorical, first_id):
        if source.is_criteos:
            ids.append(_criteos_ids(columns[role], parse_hex, f"{where} {name}"))
            if ids[-1].min(initial=0) == BAD_ID:
                faults[role] = (ids[-1] == BAD_ID).reshape(len(ids[-1]), -1).any(1)
        elif source.columns.multi_hot and name in source.columns.multi_hot:
            ids.append(as_bags(columns[role], source.columns.multi_hot[name], f"{where} {name}"))
        else:
            ids.append(as_strings(columns[role], f"{where} {name}"))

    tally, faults = Tally(blank=block.n_blank), {role: is_bad for role, is_bad in faults.items() if is_bad.any()}
    if faults or block.misfits:
        is_good = ~np.any([np.zeros(len(block.numbers), bool), *faults.values()], axis=0)
        tally.bad = len(block.misfits) + int((~is_good).sum())
        tally.first_bad = _first_fault(source, block, columns, faults)
        if not leniency.skip_bad_rows:
            advice = REPAIR if 2 * tally.bad <= len(block.numbers) else _usual_cause(source, values, faults)
            raise InputError(f"{source.table.path}, {tally.first_bad}. {advice}")
        values, ids = values[:, is_good], [x[is_good] if source.is_criteos else x.filter(is_good) for x in ids]
    dense = values[FIRST_DENSE:]
    tally.rows = values.shape[1]
    if source.has_bags:
        tally.bag_sizes = tuple(map(bag_size, ids))
    if not source.is_criteos:
        tally.negative = int(np.count_nonzero(dense < 0))
        tally.maximum = float(np.fmax.reduce(dense, axis=None, initial=0))
    return CheckedRows(values[LABEL].astype(np.int8), dense, ids, tally)


def _are_bad(values: NDArray[np.float64], role: int, source: Source) -> NDArray[np.bool_]:
    if role == LABEL:
        return ~np.isin(values, (0, 1))
    if source.has_floats:
        return np.abs(values) > MAX_FLOAT32
    return (np.abs(values) > MAX_DENSE) | (values > np.floor(values))


def _criteos_ids(column: Any, parse_hex: HexParser, where: str) -> NDArray[np.int64]:
    """Convert hex strings, or signed or unsigned integers of 32 bits."""
    if pa.types.is_fixed_size_list(column.type):
        return _criteos_ids(column.flatten(), parse_hex, where).reshape(len(column), -1)
    if pa.types.is_dictionary(column.type):
        words: NDArray[np.int64] = np.append(NO_ID, _criteos_ids(column.dictionary, parse_hex, where))
        return words.take(places_of(column), mode="clip")
    if str(column.type).endswith(("string", "binary")):
        return parse_hex(as_strings(column, where))
    if column.type in (pa.float16(), pa.float32()):
        raise InputError(f"{where}: the ids are {column.type}, which has rounded them. Write them as integers.")
    values = as_numbers(column, False, where)
    is_missing, is_bad = np.isnan(values), (values < -(2**31)) | (values >= 2**32) | (values > np.floor(values))
    ids = np.where(is_missing | is_bad, 0, values).astype(np.int64) & 2**32 - 1
    ids[is_missing], ids[is_bad] = NO_ID, BAD_ID
    return ids


def _first_fault(source: Source, block: Block, columns: list[Any], faults: dict[int, NDArray[np.bool_]]) -> str:
    found = [(line, 0, describe_misfit(source.table, line, n_cells)) for line, n_cells in block.misfits[:1]]
    for role, is_bad in faults.items():
        row, place = int(is_bad.argmax()), source.places[role] or 0
        number, value = block.numbers[row], columns[role][row].as_py()
        shown = repr(value[:40]) if isinstance(value, str) else str(value).removesuffix(".0")
        if role == LABEL:
            fault = "the label is empty" if value in (None, "") else f"the label must be 0 or 1, not {shown}"
        elif role > len(source.columns.dense):
            fault = f"{shown} is not a 32-bit id"
        elif source.has_floats:
            mark = f" with a decimal {'comma' if source.decimal_comma else 'point'}" if isinstance(value, str) else ""
            fault = f"{shown} is not a finite number{mark}"
        else:
            fault = f"{shown} is not a 32-bit integer"
        where = f"{source.table.unit} {number}, column {place + 1} ({source.table.shown(place)})"
        found.append((number, role, f"{where}: {fault}"))
    return min(found)[2]


def _usual_cause(source: Source, values: NDArray[np.float64], faults: dict[int, NDArray[np.bool_]]) -> str:
    if LABEL in faults:
        labels = [f"{value:g}" for value in np.unique(values[LABEL][np.isfinite(values[LABEL])])]
        return f"The label's values are {listing(labels) or 'no numbers'}. Save it as 0 and 1, or set dataset.label."
    if len(source.paths) > 1:
        return REPAIR
    keys = "dataset.label, dataset.dense and dataset.categorical"
    return f"Many rows near it are bad too. Check the header, {keys}, and dataset.decimal (point or comma)."
