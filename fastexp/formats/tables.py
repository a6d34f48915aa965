"""Reading small tables, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fastexp.formats.text import exceeds, read_lines
from fastexp.support.errors import InputError

SEPARATORS = ",;\t|"
MAX_TABLE_BYTES, MAX_TABLE_LINES = 1 << 30, 10_000_000
SAMPLE_LINES = 100
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without white space at their ends, and without empty ones at the row's end."""


class Table(NamedTuple):
    rows: list[Row]
    """Without blank lines and rows of only separators."""
    separator: str

    def number(self, cell: str) -> float:
        """Raises a ValueError. Where commas do not separate cells, they may be decimal ones."""
        text = cell.replace("−", "-").replace(",", "." if self.separator != "," else "?")
        return float(text.replace("_", "?"))


def read_table(path: Path) -> Table:
    refuse_workbook(path)
    if exceeds(path, MAX_TABLE_BYTES, MAX_TABLE_LINES):
        limits = f"{MAX_TABLE_BYTES >> 20:,} MiB or {MAX_TABLE_LINES:,} lines"
        raise InputError(f"{path} is larger than the limit for a table, {limits}.")
    text = io.StringIO(newline="")
    text.writelines(read_lines(path, strip=False))
    text.seek(0)
    separator = find_separator([text.readline() for _ in range(SAMPLE_LINES)])
    text.seek(0)

    rows, line_before = [], 0
    reader = csv.reader(text, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(line_before + 1, cells[1:] if separator == " " and not cells[0] else cells))
            line_before = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line_before + 1}: its quotes do not match ({error}).") from error
    return Table(rows, separator)


def refuse_workbook(path: Path) -> None:
    if path.suffix.lower() in WORKBOOKS:
        raise InputError(f"{path} is a workbook. Save it as CSV, in UTF-8.")


def column_name(cell: str) -> str:
    """So that "File Name", "file_name" and "FILENAME" are one name."""
    return re.sub(r"[\W_]+", "", cell).lower()


def find_separator(lines: list[str]) -> str:
    """The one that cuts the most lines into equally many cells; of several, into the most cells."""
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()]

    def evidence(separator: str) -> tuple[int, int]:
        counts = Counter(line.count(separator) for line in unquoted if separator in line)
        return max(((n_lines, count) for count, n_lines in counts.items()), default=(0, 0))

    best = max(SEPARATORS, key=evidence)
    is_numeric = all(re.fullmatch(r"[-+.\deE\s]*", line) for line in unquoted[1:])
    return " " if not evidence(best)[0] and is_numeric else best
