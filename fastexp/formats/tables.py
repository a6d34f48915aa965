"""The one table reader: it finds the format, separator, title and header of delimited text, JSON Lines or Parquet.

A caller says which names it knows, and what the columns mean. `cells.py` reads the rows, with Arrow.
"""

import csv
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from fastexp.formats.text import COMPRESSED, MAX_LINE_BYTES, SMALL_CHUNK_BYTES, Chunk, read_chunks, read_lines
from fastexp.support.errors import InputError, listing

SEPARATORS = "\t,;|"
SAMPLE_ROWS, LAYOUT_LINES, MAX_TITLE_LINES = 1000, 100, 20
MAX_TABLE_BYTES, MAX_TABLE_LINES = 1 << 30, 10_000_000
TABLE_ENDING = rf"\.(tsv|csv|jsonl|ndjson|json|parquet){COMPRESSED}"
ARCHIVE = re.compile(rf".*\.(zip|z\d\d|7z|rar|tgz|tar{COMPRESSED})", re.IGNORECASE)
OTHER_FORMATS = {
    ARCHIVE.pattern: "an archive. Unpack it first, and name what was inside",
    r".*\.(xlsx?|ods|numbers)": "a workbook, such as xlsx. Save it as CSV, in UTF-8",
    r".*\.tfrecords?\b.*": "in TensorFlow's TFRecord format. Convert it to Parquet or CSV",
}
SPARSE_ROW = re.compile(r"[-+]?[\d.]+([ \t]+\d+(:\d+)?:[-+.\de]+)+\s*")
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", r"\n")  # in lower case
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Row = tuple[int, tuple[str, ...]]
"""A line's number, or a row's in Parquet, and the cells as text without white space at their ends."""


@dataclass(frozen=True)
class Table:
    path: Path
    format: Literal["text", "json", "parquet"]
    names: tuple[str, ...]
    """One for each column, and empty where it has none. Nested fields are named like `audio.path`."""
    separator: str = ""
    skip_lines: int = 0
    """The title and the header."""
    n_title_lines: int = 0
    header: tuple[str, ...] = ()
    """That line's cells, even if they only number the columns."""
    has_index: bool = False
    """Whether the first column holds the row numbers that pandas and R add."""
    types: tuple[str, ...] = ()
    """Arrow's, for Parquet."""

    @property
    def unit(self) -> str:
        return "row" if self.format == "parquet" else "line"

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.names):
            places[column_name(name)].append(place)
        return dict(places)

    def shown(self, place: int) -> str:
        return self.names[place] or f"column {place + 1}"

    def find(self, name: str) -> int | None:
        """Return the place of the column that is called so, in any case and with any punctuation."""
        places = self._places.get(column_name(name), [])
        places = [place for place in places if self.names[place] == name] or places
        if len(places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns named {name}. Rename all but one.")
        return places[0] if places else None

    def require(self, name: str, key: str) -> int:
        """Return the place of the column that a config key names."""
        place = self.find(name)
        if place is None:
            raise InputError(f"{self.path} has no column {name}. Set {key} to one of: {listing(self.names, 50)}.")
        return place

    def rows(self, places: Sequence[int], *, keeps_empty: bool = False) -> Iterator[Row]:
        """Yield those columns of each row. Blank rows are left out, and one of another width is an error."""
        from fastexp.formats.cells import read_rows  # A run whose store exists should not load Arrow.

        return read_rows(self, places, keeps_empty)

    def first_rows(self, n_lines: int = SAMPLE_ROWS) -> list[list[str]]:
        """Return the cells of the first lines of delimited text, whatever their number."""
        rows = (_cut(line, self.separator) for line in _first_lines(self.path)[self.skip_lines : n_lines])
        return [row for row in rows if any(row) and tuple(row) != self.header]

    def sample(self, places: Sequence[int]) -> list[list[str]]:
        """Return the first cells of each of those columns. Any fault in them is left for `rows` to name."""
        if self.format == "text":
            rows = [row for row in self.first_rows() if len(row) == len(self.names)]
            return [[row[place] for row in rows] for place in places]
        from fastexp.formats.cells import read_sample

        return read_sample(self, places) if places else []

    def notes(self, used: Collection[int | None]) -> list[str]:
        """Return warnings that name the title and the other columns."""
        unused = [place for place in range(self.has_index, len(self.names)) if place not in used]
        unnamed = [place for place in unused if not self.names[place]]
        filled = dict(zip(unnamed, map(any, self.sample(unnamed)), strict=True)) if unnamed else {}
        names = [self.shown(place) for place in unused if filled.get(place, True)]
        notes = [f"Columns that are not used: {listing(names, 100)}."] if names else []
        if self.n_title_lines:
            notes.append(f"{self.path.name}: {self.n_title_lines} line(s) above the table are left out, as a title.")
        return notes

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row repeats the header, as it does where files were joined."""
        return len(self.header) > 1 and tuple(cell.strip().lstrip("\ufeff").strip('"') for cell in cells) == self.header

    def check_size(self, max_lines: int | None = None, max_bytes: int | None = None) -> None:
        """Refuse a table that is too large to hold in memory, without holding it."""
        max_lines, max_bytes, n_bytes = max_lines or MAX_TABLE_LINES, max_bytes or MAX_TABLE_BYTES, 0
        for chunk in read_chunks(self.path, size=MAX_LINE_BYTES) if self.format != "parquet" else ():
            n_bytes += len(chunk.text)
            if n_bytes > max_bytes or chunk.first_line + chunk.n_lines - 1 > max_lines:
                raise InputError(
                    f"{self.path} is larger than the limit of {max_bytes >> 20:,} MiB or {max_lines:,} lines."
                )


def open_table(path: Path, count_names: Callable[[list[str]], int]) -> Table:
    """Find a table's layout. Its header is the line, of the first 20, in which `count_names` knows the most cells."""
    refuse_other_formats(path)
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            from fastexp.formats.cells import open_parquet

            return open_parquet(path)
    lines = _first_lines(path)[:LAYOUT_LINES]
    first = next((line.strip() for line in lines if line.strip()), "")
    if re.match(r'(\[\s*)?\{\s*"|\[$', first) or re.search(rf"\.(jsonl?|ndjson){COMPRESSED}$", path.name.lower()):
        records = islice(read_records(path), SAMPLE_ROWS)
        return Table(path, "json", tuple({name: None for _, record in records for name in record}))
    if SPARSE_ROW.fullmatch(first):
        raise InputError(f"{path} is in the libffm or libsvm format. Convert it to a table with a column per field.")

    separator, header_line = _find_header(lines, _find_separator(lines), count_names)
    rows = [_cut(line, separator) for line in lines]
    below = [row for row in rows[header_line:] if any(row)]
    _, width = max(((count, width) for width, count in Counter(map(len, below)).items()), default=(0, 0))
    if header_line:
        header = rows[header_line - 1]
        names = _names_of(header, [row for row in below if len(row) == width and row != header])
        n_titles = sum(map(any, rows[: header_line - 1]))
        has_index = len(names) > 1 and names[0] in ("", "Unnamed: 0") and all(row[0].isdecimal() for row in below[:3])
        return Table(path, "text", names, separator, header_line, n_titles, tuple(header), has_index)

    start = next((k for k, row in enumerate(rows) if any(row) and not _is_title(row, width, separator)), 0)
    titles = [k + 1 for k in range(start) if any(rows[k])] if start <= MAX_TITLE_LINES else []
    if below and _numbers_columns(rows[start]):
        header = rows[start]
        width = width if len(below) > 1 else len(header)
        has_index = not header[0] or width == len(header) + 1
        return Table(path, "text", ("",) * width, separator, start + 1, len(titles), tuple(header), has_index)
    return Table(path, "text", ("",) * width, separator, max(titles, default=0), len(titles))


def refuse_other_formats(path: Path) -> None:
    for pattern, what in OTHER_FORMATS.items():
        if re.fullmatch(pattern, path.name, re.IGNORECASE) and path.is_file():
            raise InputError(f"{path} is {what}.")


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and its JSON object, with the fields of nested objects named like `translation.de`."""
    for number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: not a JSON object. Each line must hold one.")
        for name in [name for name, value in record.items() if isinstance(value, dict)]:
            record.update({f"{name}.{field}": value for field, value in record.pop(name).items()})
        yield number, record


def has_decimal_commas(table: Table, cells: Sequence[str], advice: str | None = None) -> bool:
    """Return whether these numbers have decimal commas. With `advice`, refuse any that may be groups of thousands."""
    commas, points = ([cell for cell in cells if mark in cell and NUMBER.fullmatch(cell)] for mark in ",.")
    is_comma = len(commas) > len(points)
    # A spreadsheet that separates cells with semicolons groups thousands with points.
    doubtful = commas if is_comma else points if table.separator == ";" else []
    if advice and doubtful and all(map(THOUSANDS.fullmatch, doubtful)):
        advice = advice.format("comma" if is_comma else "point")
        raise InputError(f"{table.path}: a value such as {doubtful[0]} may have decimals or thousands. {advice}")
    return is_comma


def column_name(cell: str) -> str:
    """Normalise a header cell, so that "File Name", "file_name" and "FILENAME" are one name."""
    return re.sub(r"[\W_]+", "", cell).casefold() or cell


def counting(names: Collection[str]) -> Callable[[list[str]], int]:
    """Return a `count_names` for `open_table` that knows these names."""
    known = set(map(column_name, names))
    return lambda cells: len(known.intersection(map(column_name, cells)))


def as_text(cell: object) -> object:
    """Put an apostrophe before a CSV's text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell


def _first_lines(path: Path) -> list[str]:
    """Return a sample of lines. Only the first must be valid text, so that a bad row can still be skipped."""
    text = b""
    for chunk in read_chunks(path, size=2 * SMALL_CHUNK_BYTES):
        if not text:
            Chunk(chunk.text[: chunk.text.tobytes().index(b"\n") + 1], 1, 1).lines(path)
        text += chunk.text.tobytes()
        if text.count(b"\n") > MAX_TITLE_LINES or len(text) > MAX_LINE_BYTES:
            break
    return text.decode(errors="replace").split("\n")[:-1]


def _cut(line: str, separator: str) -> list[str]:
    """Cut one line into cells, well enough to find the layout by."""
    cells = line.split(None if separator == " " else separator)
    if '"' in line:
        with suppress(csv.Error):
            quoted = line.strip() if separator == " " else line
            cells = next(csv.reader([quoted], delimiter=separator, skipinitialspace=True, strict=separator == "\t"))
    return list(map(str.strip, cells))


def _find_separator(lines: list[str]) -> str:
    """Return a tab if most lines have one. Otherwise return what cuts the most lines into equally many cells."""
    unquoted = [re.sub(r'"[^"\t]*"', '"', line).strip(" \r") for line in lines if line.strip()]
    if 2 * sum("\t" in line for line in unquoted) > len(unquoted):
        return "\t"

    def evidence(separator: str) -> tuple[int, int]:
        counts = Counter(line.count(separator) for line in unquoted if separator in line)
        return max(((n_lines, count) for count, n_lines in counts.items()), default=(0, 0))

    best = max(SEPARATORS, key=evidence)
    is_rare = 2 * evidence(best)[0] < len(unquoted)
    widths = Counter(len(line.split()) for line in unquoted if " " in line)
    return " " if is_rare and 2 * max(widths.values(), default=0) > len(unquoted) else best


def _find_header(lines: list[str], usual: str, count_names: Callable[[list[str]], int]) -> tuple[str, int]:
    """Return the separator and the header's line number, which is 0 if there is none."""
    best, found = (0, False, 0), (usual, 0)
    for number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        for separator in dict.fromkeys(SEPARATORS + usual):
            if separator in line or separator == "\t":
                cells = _cut(line, separator)
                merit = count_names(cells), separator != " ", len(cells)
                if merit[0] and merit > best:
                    best, found = merit, (separator, number)
    # Some corpora name the two languages in every row.
    rows = {tuple(_cut(line, found[0])) for line in lines[:MAX_TITLE_LINES]} if found[1] else set()
    n_alike = sum(count_names(list(row)) >= best[0] for row in rows)
    return (usual, 0) if n_alike > max(len(rows) / 2, 1) else found


def _names_of(header: list[str], rows: list[list[str]]) -> tuple[str, ...]:
    """Return a name for each column of the rows, which may have empty cells at their end, or R's row names."""
    names = list(header)
    while not names[-1]:
        names.pop()
    if rows and len(rows[0]) >= len(names) and not any(cell for row in rows for cell in row[len(names) :]):
        return (*names, *[""] * (len(rows[0]) - len(names)))
    numbers = {row[0] for row in rows if row[0].isdecimal()}
    if rows and len(rows[0]) == len(header) + 1 and len(numbers) == len(rows) and "0" not in numbers:
        return ("", *header)
    return tuple(header)


def _is_title(row: list[str], width: int, separator: str) -> bool:
    """Return whether a line starts with words, and is narrower than the table or mostly empty."""
    is_narrow = len(row) < width or (separator == " " and len(row) > width) or 2 * sum(map(bool, row)) < width
    starts_with_words = bool(re.search(r"[^\W\d]", row[0])) and not NUMBER.fullmatch(row[0])
    return is_narrow and starts_with_words and not _numbers_columns(row)


def _numbers_columns(row: list[str]) -> bool:
    """Return whether it is the header that pandas or R makes up for columns without names."""
    cells = row if row[0] else row[1:]
    numberings = [str(k) for k in range(len(cells))], [f"V{k + 1}" for k in range(len(cells))]
    return len(cells) > 1 and cells in numberings
