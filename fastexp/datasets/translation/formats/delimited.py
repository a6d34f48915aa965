"""TSV, in which quotes are text unless a spreadsheet has plainly added them, and CSV."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median

from fastexp.datasets.translation.formats.fields import Fields
from fastexp.formats.tables import SAMPLE_LINES, Row, find_separator
from fastexp.formats.text import read_lines
from fastexp.support.errors import InputError

MOST_TITLE_ROWS = 10
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*\r?\n?")


def read_delimited(
    path: Path, fields: Fields, note: Callable[[str], None], *, is_csv: bool, is_reversed: bool
) -> Iterator[tuple[str, str]]:
    """Without a header the source comes first, unless the file's name says that it `is_reversed`."""
    rows = (row for row in _rows(path, is_csv) if any(map(str.strip, row.cells)))
    sample = list(islice(rows, SAMPLE_LINES))
    if not sample:
        return
    header = next((k for k, row in enumerate(sample[:MOST_TITLE_ROWS]) if fields.among(row.cells)), None)
    widths = [len(row.cells) for row in sample[:MOST_TITLE_ROWS]]
    first = next((k for k, width in enumerate(widths) if width > 1), 0) if header is None else header
    if first:
        note(f"{path.name}: what precedes line {sample[first].line} is taken for a title, and left out.")
    top = sample[first]
    if header is None:
        source, target = _unnamed_columns(path, sample[first:], fields, is_reversed)
        if not fields.columns:
            note(
                f"{path.name} has no header, so its {'second' if source else 'first'} column is taken for "
                f"{fields.source}, as in {top.cells[source][:40]!r}, and its {'first' if source else 'second'} for "
                f"{fields.target}. dataset.columns changes that."
            )
    else:
        source, target = fields.require(top.cells, f"{path}, line {top.line}")

    width = len(top.cells)
    for line, cells in chain(sample[first + (header is not None) :], rows):
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} column(s), but line {top.line} has {width}. "
                "A sentence may hold neither the separator nor a line break, unless it is quoted as spreadsheets do."
            )
        yield cells[source].strip(), cells[target].strip()


def _unnamed_columns(path: Path, sample: list[Row], fields: Fields, is_reversed: bool) -> tuple[int, int]:
    top, *below = sample
    where, names = f"{path}, line {top.line}", [cell.strip()[:40] for cell in top.cells]
    if len(names) < 2:
        hint = " It seems to end its lines with CR alone." if "\r" in top.cells[0] else ""
        raise InputError(f"{where}: it has one column, but a table needs two, with tabs between them in TSV.{hint}")
    if any("\r" in cell.strip() for cell in top.cells) and not below:
        raise InputError(f"{path} seems to end its lines with CR alone. Save it with LF or CRLF.")
    is_wordy = bool(below) and median(len(" ".join(row.cells).split()) for row in below) >= 2 * len(names)
    names_one = not {name.lower() for name in names}.isdisjoint((fields.source.lower(), fields.target.lower()))
    if fields.columns or names_one or (is_wordy and all(re.fullmatch(r"([\w.-]*\w)?", name) for name in names)):
        return fields.require(names, where)
    if any(all(re.fullmatch(r"[\d.\s]*", "".join(row.cells[k : k + 1])) for row in sample) for k in (0, 1)):
        raise InputError(
            f"{where}: the first two columns are not both text. Count from 0, as in 'dataset.columns=[1,3]'."
        )
    return (1, 0) if is_reversed else (0, 1)


def _rows(path: Path, is_csv: bool) -> Iterator[Row]:
    lines = read_lines(path, strip=False)
    if not is_csv and not _is_quoted(path):
        yield from (Row(number, line.split("\t")) for number, line in enumerate(lines, 1))
        return
    separator = find_separator(list(islice(read_lines(path), SAMPLE_LINES))) if is_csv else "\t"
    reader, line_before = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True), 0
    try:
        for cells in reader:
            yield Row(line_before + 1, cells)
            line_before = reader.line_num
    except csv.Error as error:
        is_line_end = "new-line character" in str(error)
        cause = (
            "it ends with CR alone. Save it with LF or CRLF" if is_line_end else f"its quotes are not CSV's ({error})"
        )
        raise InputError(f"{path}, line {line_before + 1}: {cause}.") from error


def _is_quoted(path: Path) -> bool:
    """Whether every quote is where a spreadsheet would put one, and they cannot all be a sentence's own."""
    is_evident, is_all_quoted = False, True
    for line in read_lines(path, strip=False):
        if '"' in line:
            if not QUOTED_ROW.fullmatch(line):
                return False
            is_evident = is_evident or '""' in line or any("\t" in inside for inside in line.split('"')[1::2])
        is_all_quoted = is_all_quoted and (line.count('"') >= 4 or not line.strip())
    return is_evident or is_all_quoted
