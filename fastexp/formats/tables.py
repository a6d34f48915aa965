"""Reading delimited tables as people and spreadsheets save them: the separator, the quotes and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fastexp.formats.text import MAX_LINE_BYTES, exceeds, read_lines
from fastexp.support.errors import InputError

SEPARATORS = ",;\t|"
MAX_TABLE_BYTES, MAX_TABLE_LINES = 1 << 30, 10_000_000
SAMPLE_LINES, MAX_TITLE_LINES = 100, 20
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
LONE_CR = re.compile(r"(?<=\r)(?=[^\r\n])")
# A quoted cell may hold tabs or line breaks. One with both has swallowed rows, from a stray quote to the next.
_CELL = r'(?:"(?:[^"\t]|"")*+"|"(?:[^"\n]|"")*+"|[^"\t\n]*+)'
QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*\r?\n?")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    rows: list[Row]
    """Without blank rows, white space around cells, or empty cells at the end of a row."""
    separator: str

    def number(self, cell: str) -> float:
        """Parse a number, or raise ValueError. A comma is a decimal one unless commas separate the cells."""
        text = cell.replace("−", "-").replace(",", "." if self.separator != "," else "?")
        return float(text.replace("_", "?"))


def read_table(path: Path) -> Table:
    """Read a whole table into memory."""
    refuse_workbook(path)
    if exceeds(path, MAX_TABLE_BYTES, MAX_TABLE_LINES):
        limits = f"{MAX_TABLE_BYTES >> 20:,} MiB or {MAX_TABLE_LINES:,} lines"
        raise InputError(f"{path} is larger than the limit for a table, {limits}.")
    separator, rows = separator_of(path), []
    for line, raw_cells in read_rows(path, separator):
        cells = [cell.strip() for cell in raw_cells]
        while not cells[-1]:
            cells.pop()
        rows.append(Row(line, cells[1:] if separator == " " and not cells[0] else cells))
    return Table(rows, separator)


def read_rows(path: Path, separator: str) -> Iterator[Row]:
    """Yield the rows that are not blank. In TSV, quotes are text unless a program has plainly added them."""
    if separator == "\t" and not _is_quoted(path):
        rows: Iterator[Row] = (Row(number, line.split("\t")) for number, line in enumerate(_lines(path), 1))
    else:
        rows = _quoted_rows(path, separator)
    return (row for row in rows if any(map(str.strip, row.cells)))


def separator_of(path: Path) -> str:
    return find_separator(list(islice(_lines(path), SAMPLE_LINES)))


def refuse_workbook(path: Path) -> None:
    if path.suffix.lower() in WORKBOOKS:
        raise InputError(f"{path} is a workbook. Save it as CSV, in UTF-8.")


def column_name(cell: str) -> str:
    """Normalise a header cell, so that "File Name", "file_name" and "FILENAME" are one name."""
    return re.sub(r"[\W_]+", "", cell).lower()


def as_text(cell: object) -> object:
    """For writing a CSV: put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell


def find_separator(lines: list[str]) -> str:
    """Return the separator that cuts the most lines into equally many cells; of several, into the most cells."""
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()]

    def evidence(separator: str) -> tuple[int, int]:
        counts = Counter(line.count(separator) for line in unquoted if separator in line)
        return max(((n_lines, count) for count, n_lines in counts.items()), default=(0, 0))

    best = max(SEPARATORS, key=evidence)
    is_numeric = all(re.fullmatch(r"[-+.\deE\s]*", line) for line in unquoted[1:])
    return " " if not evidence(best)[0] and is_numeric else best


def _lines(path: Path) -> Iterator[str]:
    """A lone CR is text, unless the file has no other line ends, as Excel for the Mac saves it."""
    lines = read_lines(path, strip=False)
    first = list(islice(lines, 2))
    return chain(LONE_CR.split(first[0]) if len(first) == 1 else first, lines)


def _quoted_rows(path: Path, separator: str) -> Iterator[Row]:
    lines = (part for line in _lines(path) for part in (LONE_CR.split(line) if "\r" in line else [line]))
    return split_rows(lines, path, separator, skip_spaces=separator != "\t")


def split_rows(
    lines: Iterable[str], path: Path, separator: str, *, first_line: int = 1, skip_spaces: bool = False
) -> Iterator[Row]:
    """Cut lines of CSV into cells, and refuse quotes that do not match."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=True), first_line
    try:
        for cells in reader:
            last = first_line + reader.line_num - 1
            if last > start and _holds_rows(cells, separator):
                raise csv.Error(f"a quote opens here, and takes in the rows up to line {last}")
            yield Row(start, cells)
            start = last + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: its quotes do not match ({error}).") from error


def _holds_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of a row that spans lines is as wide as a row. Two commas in two lines could be chance."""
    counts = [line.count(separator) for line in separator.join(cells).split("\n")]
    return set(counts) == {len(cells) - 1} and sum(counts) > 2


def _is_quoted(path: Path) -> bool:
    """Whether every quote of a TSV file is where a program would put one, and they cannot all be the text's own."""
    is_needed, quotes_every_row, quotes_commas, is_first, row = False, True, True, True, ""
    for line in _lines(path):
        if not (row or quotes_every_row or quotes_commas or '"' in line):  # It can show nothing new.
            continue
        row += line
        if row.count('"') % 2 and len(row) < MAX_LINE_BYTES:
            continue
        if '"' in row and not QUOTED_ROW.fullmatch(row):
            return False
        outside, inside = row.split('"')[::2], row.split('"')[1::2]
        is_needed = is_needed or '""' in row or any("\t" in cell or "\n" in cell for cell in inside)
        if row.strip():
            quotes_every_row = quotes_every_row and len(inside) >= (2 if is_first else 1)  # As R does.
            is_first = False
        # Excel quotes exactly the cells that hold a comma.
        quotes_commas = quotes_commas and all("," in cell for cell in inside) and "," not in "".join(outside)
        row = ""
    return not row and (is_needed or quotes_every_row or quotes_commas)
