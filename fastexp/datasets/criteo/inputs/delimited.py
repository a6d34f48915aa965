"""Cutting a table's text into cells with Arrow, in pieces that threads can take one each.

Arrow forgives a stray quote, which can swallow rows, and does not count lines. So its result stands only where every
line is plainly one row. Any other piece is cut by Python's strict parser, which can name the line.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fastexp.datasets.criteo.inputs.chunks import MAX_LINE_BYTES, NEWLINE, read_chunks
from fastexp.datasets.criteo.inputs.header import TableLayout
from fastexp.datasets.criteo.inputs.text import TextLayout
from fastexp.datasets.criteo.rows import IGNORED, LABEL
from fastexp.formats.tables import split_rows
from fastexp.formats.text import decode_line

QUOTE, CR = b'"\r'
CACHED_BYTES = 1 << 19  # Text is worked on in parts that stay in a core's cache.


class Piece(NamedTuple):
    text: NDArray[np.uint8]
    first_line: int
    n_lines: int
    has_quotes: bool


class Cells(NamedTuple):
    by_role: dict[int, Any]  # Arrow's arrays
    numbers: Sequence[int]  # each row's line, or its number in a Parquet file
    n_blank: int = 0
    misfits: Sequence[tuple[int, int]] = ()  # the line, and the number of cells, of each row of another width


def read_pieces(path: Path, layout: TextLayout, observe: Callable[[Any], object]) -> Iterator[Piece]:
    """Yield the text below the header, in whole rows."""
    line, rest = layout.skip_lines + 1, np.empty(0, np.uint8)
    for chunk in read_chunks(path, layout.skip_bytes, observe):
        text = np.concatenate([rest, chunk.text]) if len(rest) else chunk.text
        n_quotes = _count(text, QUOTE)
        text, rest = np.split(text, [_last_open_row(text) if n_quotes % 2 else len(text)])
        if n_lines := _count(text, NEWLINE):
            yield Piece(text, line, n_lines, n_quotes > 0)
            line += n_lines
        if chunk.failure:
            raise layout.unreadable(path, line, chunk)
    if len(rest):
        yield Piece(rest, line, _count(rest, NEWLINE), True)


def _count(text: NDArray[np.uint8], byte: int) -> int:
    return sum(int(np.count_nonzero(text[k : k + CACHED_BYTES] == byte)) for k in range(0, len(text), CACHED_BYTES))


def _last_open_row(text: NDArray[np.uint8]) -> int:
    """Return the start of the row whose quoted cell goes on in the next chunk. A lone inch mark opens none."""
    start = max(len(text) - MAX_LINE_BYTES, 0)
    is_closed = np.cumsum(text[start:][::-1] == QUOTE)[::-1] % 2 == 1  # An odd number after leaves an even one before.
    ends = np.flatnonzero((text[start:] == NEWLINE) & is_closed)
    return start + int(ends[-1]) + 1 if len(ends) else len(text) if start else 0


def split_cells(piece: Piece, path: Path, layout: TableLayout) -> Cells:
    """The label and the dense values come as floats if Arrow can read them all, and otherwise as text."""
    assert layout.text
    if _is_text(piece.text) and (not piece.has_quotes or _has_plain_quotes(piece.text, layout.text.delimiter[0])):
        for numbers in (pa.float64(), pa.string()):
            if cells := _with_arrow(piece, layout, layout.text.delimiter.decode(), numbers):
                return cells
    return _with_python(piece, path, layout, layout.text.delimiter.decode())


def _with_arrow(piece: Piece, layout: TableLayout, separator: str, numbers: Any) -> Cells | None:
    names = list(map(str, range(len(layout.roles))))
    roles = {name: role for name, role in zip(names, layout.roles, strict=True) if role != IGNORED}
    types = {name: numbers if role <= len(layout.columns.dense) else pa.string() for name, role in roles.items()}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(piece.text)),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=CACHED_BYTES, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=piece.has_quotes),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=[""],
                decimal_point="," if layout.decimal_comma else ".",
                include_columns=list(roles),
            ),
        ).combine_chunks()
    except pa.ArrowInvalid:
        return None
    if len(table) != piece.n_lines or _has_empty_row(table.columns):
        return None
    by_role = {role: table[name].chunk(0) for name, role in roles.items()}
    return Cells(by_role, range(piece.first_line, piece.first_line + piece.n_lines))


def _is_text(text: NDArray[np.uint8]) -> bool:
    """Whether it is UTF-8 without a NUL, and without the BOM that Arrow would drop from its start."""
    if text.view(np.int8).min() > 0:
        return True
    try:
        return bool(text.min()) and not str(text.data, "utf-8").startswith("\ufeff")
    except UnicodeDecodeError:
        return False


def _has_plain_quotes(text: NDArray[np.uint8], separator: int) -> bool:
    """Whether, taken in pairs, each quote opens a cell or closes one. A doubled quote does both."""
    quotes = np.flatnonzero(text == QUOTE)
    is_edge = np.isin(np.arange(256), [separator, NEWLINE, CR, QUOTE])
    return len(quotes) % 2 == 0 and bool(is_edge[text[quotes[::2] - 1]].all() and is_edge[text[quotes[1::2] + 1]].all())


def _has_empty_row(columns: Sequence[Any]) -> bool:
    is_empty = True
    for column in columns:
        is_empty = pc.and_(is_empty, pc.equal(column, "") if column.type == pa.string() else pc.is_null(column))
        if not pc.any(is_empty).as_py():
            return False
    return True


def _with_python(piece: Piece, path: Path, layout: TableLayout, separator: str) -> Cells:
    lines = (
        decode_line(line, path, number) for number, line in enumerate(io.BytesIO(piece.text.data), piece.first_line)
    )
    rows, misfits, n_blank = [], [], 0
    for row in split_rows(lines, path, separator, first_line=piece.first_line):
        cells = row.cells or [""]
        fits, has_values = len(cells) == len(layout.roles), any(map(str.strip, cells))
        # Without a label, a row may have no value at all, and it still needs its prediction.
        if fits and (has_values or LABEL not in layout.roles):
            rows.append(row._replace(cells=cells))
        elif has_values:
            misfits.append((row.line, len(cells)))
        else:
            n_blank += 1
    by_role = {
        role: pa.array([row.cells[place] for row in rows], pa.string())
        for place, role in enumerate(layout.roles)
        if role != IGNORED
    }
    return Cells(by_role, [row.line for row in rows], n_blank, misfits)
