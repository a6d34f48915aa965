"""Reading the named columns of any table, as checked labels, dense values and ids."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastexp.datasets.criteo.inputs import arrays
from fastexp.datasets.criteo.inputs.delimited import Cells, Piece, read_pieces, split_cells
from fastexp.datasets.criteo.inputs.header import TableLayout
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.text import REPAIR
from fastexp.datasets.criteo.rows import FIRST_DENSE, LABEL, NO_LABEL, Leniency, Tally
from fastexp.features.ids.strings import Strings, as_strings
from fastexp.support.errors import InputError

BATCH_CELLS = 1 << 20
NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?$"
WORDS = {"true": "1", "false": "0", **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none", r"\n"), "nan")}
MAX_FLOAT32 = float(np.finfo(np.float32).max)


class TableRows(NamedTuple):
    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[np.float32]  # (n, n_dense), NaN where missing
    ids: list[Strings]


def read_table(path: Path, layout: TableLayout, leniency: Leniency, tally: Tally) -> Iterator[TableRows]:
    """Yield blocks of rows. For several threads, call `convert` on each of `read_blocks`."""
    for block in read_blocks(path, layout):
        rows, own = convert(block, path, layout, leniency)
        tally.add(own)
        if own.rows:
            yield rows


def look_transformed(sources: Sequence[Source]) -> bool:
    """Guess from the first rows, by the rule for Criteo's Parquet."""
    blocks: list[NDArray[np.float32]] = []
    for source in sources:
        assert isinstance(source.layout, TableLayout)
        for rows in read_table(source.path, source.layout, Leniency(skip_bad_rows=True), Tally()):
            blocks.append(rows.dense)
            if sum(map(len, blocks)) >= arrays.BLOCK_ROWS:
                return arrays.are_transformed(np.concatenate(blocks)[: arrays.BLOCK_ROWS])
    return any(map(len, blocks)) and arrays.are_transformed(np.concatenate(blocks))


def read_blocks(path: Path, layout: TableLayout, observe: Callable[[Any], object] = len) -> Iterator[Piece | Cells]:
    if layout.text:
        yield from read_pieces(path, layout.text, observe)
        return
    start, size = 1, max(BATCH_CELLS // len(layout.columns.names), 1)
    for by_role in arrays.parquet_batches(path, layout.roles, size, in_parallel=True):
        numbers = range(start, start + len(by_role[FIRST_DENSE]))
        yield Cells(by_role, numbers)
        start = numbers.stop


def convert(block: Piece | Cells, path: Path, layout: TableLayout, leniency: Leniency) -> tuple[TableRows, Tally]:
    """Return the block's good rows, and its statistics."""
    if isinstance(block, Piece):
        block = split_cells(block, path, layout)
    columns, first_id = layout.columns, FIRST_DENSE + len(layout.columns.dense)
    places = [f"{path}, column {name}" for name in columns.names]
    values = np.full((first_id, len(block.numbers)), NO_LABEL, np.float64)
    for role in range(LABEL if LABEL in layout.roles else FIRST_DENSE, first_id):
        values[role] = _numbers(block.by_role[role], layout.decimal_comma, places[role])
    is_bad = np.abs(values) > MAX_FLOAT32
    if LABEL in layout.roles:
        is_bad[LABEL] = (values[LABEL] != 0) & (values[LABEL] != 1)
    ids = [block.by_role[role] for role in range(first_id, len(places))]
    if not layout.text:
        ids = list(map(as_strings, ids, places[first_id:]))

    tally, is_good = Tally(blank=block.n_blank), ~is_bad.any(0)
    if block.misfits or not is_good.all():
        tally.bad, tally.first_bad = len(block.misfits) + int((~is_good).sum()), _first_fault(block, is_bad, layout)
        if not leniency.skip_bad_rows:
            raise InputError(
                f"{path}, {tally.first_bad}. {REPAIR if 2 * tally.bad <= len(block.numbers) else _usual(layout)}"
            )
        values, ids = values[:, is_good], [column.filter(is_good) for column in ids]
    dense = values[FIRST_DENSE:].T.astype(np.float32, order="C")
    tally.rows, tally.negative = len(dense), int(np.count_nonzero(dense < 0))
    tally.maximum = float(np.fmax.reduce(dense, axis=None, initial=0))
    return TableRows(values[LABEL].astype(np.int8), dense, ids), tally


def _numbers(column: Any, decimal_comma: bool, where: str) -> NDArray[np.float64]:
    """NaN marks a missing value, and infinity one that is no number."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not str(column.type).startswith(("string", "large_string")):
        if not str(column.type).startswith(arrays.NUMERIC_TYPES):
            raise InputError(f"{where}: its type is {column.type}, but it must hold plain numbers.")
        return np.asarray(column.cast(pa.float64(), safe=False))
    column = column.cast(pa.string())
    if decimal_comma:
        column = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
    with suppress(pa.ArrowInvalid):
        return np.asarray(pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64()))
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.fill_null(column, "")))
    words = pc.fill_null(pa.array(WORDS.values()).take(pc.index_in(text, pa.array(WORDS))), "inf")
    return np.asarray(pc.if_else(pc.match_substring_regex(text, NUMBER), pc.ascii_ltrim(text, "+"), words).cast("f8"))


def _first_fault(cells: Cells, is_bad: NDArray[np.bool_], layout: TableLayout) -> str:
    width, unit = len(layout.roles), "line" if layout.text else "row"
    faults = [(line, f"line {line}: it has {n} fields instead of {width}") for line, n in cells.misfits[:1]]
    for row, role in np.argwhere(is_bad.T)[:1].tolist():
        place, value = layout.roles.index(role), cells.by_role[role][row].as_py()
        shown = repr(value[:40]) if isinstance(value, str) else str(value).removesuffix(".0")
        if role != LABEL:
            fault = f"{shown} is not a finite number"
            if isinstance(value, str):
                fault += f" with a decimal {'comma' if layout.decimal_comma else 'point'}"
        else:
            fault = "the label is empty" if value in (None, "") else f"the label must be 0 or 1, not {shown}"
        number = cells.numbers[row]
        faults.append((number, f"{unit} {number}, column {place + 1} ({layout.names[place]}): {fault}"))
    return min(faults)[1]


def _usual(layout: TableLayout) -> str:
    decimal = ", and dataset.decimal (point or comma)" if layout.text else ""
    return f"Many rows near it are bad too. Check the header, dataset.label and dataset.dense{decimal}."
