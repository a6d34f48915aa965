"""Finding the header of a table, and in it the columns that the user has named."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastexp.datasets.criteo.inputs.chunks import MAX_LINE_BYTES, read_chunks
from fastexp.datasets.criteo.inputs.text import TextLayout, sniff_text
from fastexp.datasets.criteo.rows import IGNORED
from fastexp.datasets.criteo.settings import Columns
from fastexp.formats.tables import MAX_TITLE_LINES, SEPARATORS
from fastexp.formats.text import CR_ALONE, UTF16_BOMS, is_archive, utf16_error
from fastexp.support.errors import InputError, listing, suggest

SAMPLE_ROWS = 1000
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Header(NamedTuple):
    """A line that may be the header, with one way to cut it."""

    names: list[str]
    separator: str
    skip_bytes: int
    skip_lines: int
    title_lines: int
    below: list[bytes]

    def rows(self) -> Iterator[list[str]]:
        """Yield the first rows. Any fault is left for the real reader to name."""
        lines = (line.decode(errors="replace") for line in self.below)
        with suppress(csv.Error):
            for cells in islice(csv.reader(lines, delimiter=self.separator), SAMPLE_ROWS):
                if any(cells := [cell.strip() for cell in cells]):
                    yield cells


@dataclass(frozen=True)
class TableLayout:
    """A role is a position in `columns.names`: the label, then the dense columns, then the categorical ones."""

    roles: tuple[int, ...]
    names: tuple[str, ...]
    columns: Columns
    text: TextLayout | None = None  # None for Parquet
    decimal_comma: bool = False
    n_rows: int = 0  # known for Parquet only


def sniff_table(path: Path, columns: Columns) -> TableLayout | None:
    """Return the layout of delimited text, or None if it is plainly another file than a log with these columns."""
    wanted = {name.casefold() for name in columns.names}

    def n_wanted(header: Header) -> int:
        return len(wanted & {name.casefold() for name in header.names})

    header = max(_headers(path), key=n_wanted, default=None)
    if header is not None and not n_wanted(header):
        header = _criteos(path, header)
    if header is None or (roles := named_roles(header.names, columns, path)) is None:
        return None
    dense = [place for place, role in enumerate(roles) if 0 < role <= len(columns.dense)]
    comma = columns.decimal == "comma" if columns.decimal else _has_decimal_commas(header, dense, path)
    names, skips = tuple(header.names), (header.skip_bytes, header.skip_lines, header.title_lines)
    return TableLayout(roles, names, columns, TextLayout(header.separator.encode(), roles, names, *skips), comma)


def named_roles(names: Sequence[str], columns: Columns, path: Path) -> tuple[int, ...] | None:
    """Return each column's role. A table that lacks features is an error if it has the label, and otherwise None."""
    roles = [IGNORED] * len(names)
    for role, wanted in enumerate(columns.names):
        places = [k for k, name in enumerate(names) if name == wanted]
        if not places:
            others = {k: name for k, name in enumerate(names) if name not in columns.names}
            places = [k for k, name in others.items() if name.casefold() == wanted.casefold() and roles[k] == IGNORED]
        if len(places) > 1:
            raise InputError(f"{path} has {len(places)} columns named {wanted}. Rename all but one.")
        if places:
            roles[places[0]] = role
    if set(range(1, len(columns.names))) <= set(roles):
        return tuple(roles)
    if 0 in roles and max(roles) > 0:
        raise lacking(path, names, columns)
    return None


def lacking(path: Path, names: Sequence[str], columns: Columns) -> InputError:
    present = {name.casefold() for name in names}
    absent = [name for name in columns.names[1:] if name.casefold() not in present] or [columns.label]
    return InputError(
        f"{path} has no column {listing(absent)}.{suggest(absent[0], names)} Its columns are {listing(names, 200)}."
    )


def likely_header(path: Path) -> Header | None:
    """The first of the widest lines that hold no number, and are as wide as the row below."""

    def is_likely(header: Header) -> bool:
        named = [name for name in header.names if name]
        is_full = 2 * len(named) > len(header.names) > 1 and len(next(header.rows(), header.names)) == len(header.names)
        return is_full and all(name.isprintable() and not NUMBER.fullmatch(name) for name in named)

    return max(filter(is_likely, _headers(path)), key=lambda header: len(header.names), default=None)


def _headers(path: Path) -> Iterator[Header]:
    chunk = next(read_chunks(path, size=2 * MAX_LINE_BYTES))
    sample = chunk.text.tobytes() or chunk.rest
    if sample.startswith(UTF16_BOMS):
        raise utf16_error(path)
    if not sample and chunk.is_damaged:
        raise InputError(f"{path}: {chunk.failure}.")
    if is_archive(sample) or b"\0" in sample.partition(b"\n")[0]:
        return
    at = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
    lines = sample[at:].split(b"\n")
    if b"\r" in lines[0].strip():
        raise InputError(f"{path} {CR_ALONE}")
    for number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        at += len(line) + 1
        for separator in SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line.decode(errors="replace")], delimiter=separator))
                n_titles = sum(bool(above.strip(b" \r" + separator.encode())) for above in lines[: number - 1])
                yield Header([cell.strip() for cell in cells], separator, at, number, n_titles, lines[number:])


def _criteos(path: Path, first_line: Header) -> Header | None:
    """Criteo's own text has no header, and goes by the names label, I1 to I13 and C1 to C26."""
    layout = sniff_text(path)
    if layout is None or layout.skip_lines or likely_header(path):
        return None
    return Header(list(layout.names), layout.delimiter.decode(), layout.skip_bytes, 0, 0, first_line.below)


def _has_decimal_commas(header: Header, places: Sequence[int], path: Path) -> bool:
    cells = [row[k] for row in header.rows() if len(row) == len(header.names) for k in places]
    commas, points = ([cell for cell in cells if mark in cell and NUMBER.fullmatch(cell)] for mark in ",.")
    is_comma = len(commas) > len(points)
    # A spreadsheet that separates cells with semicolons groups thousands with points.
    doubtful = commas if is_comma else points if header.separator == ";" else []
    if doubtful and all(map(THOUSANDS.fullmatch, doubtful)):
        raise InputError(
            f"{path}: a value such as {doubtful[0]} may have decimals or thousands. If those are decimals, set "
            f"dataset.decimal={'comma' if is_comma else 'point'}. Otherwise save the numbers without grouping."
        )
    return is_comma
