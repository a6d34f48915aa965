"""Detecting the layout of a text file, and describing its bad lines.

Both parsers accept the same lines:
- Spaces and CRs around a field are stripped, and then one pair of double quotes.
- A number is an integer that may end in ".0". An id is 1 to 8 hex digits. Either may be empty.
- A line of nothing but separators is blank.
- A line may lack its last ids only if trimming trailing tabs could explain that.
- If such a line, or a last line without a newline, ends in an id of fewer than 8 digits, it is rejected as cut off,
  unless other ids in the line are short too.
"""

import codecs
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from fastexp.datasets.criteo.inputs.chunks import MAX_LINE_BYTES, Chunk, read_chunks
from fastexp.datasets.criteo.inputs.columns import STANDARD_NAMES, OtherLayout, roles_of
from fastexp.datasets.criteo.rows import FIRST_ID, IGNORED, LABEL, N_DENSE, N_FIELDS
from fastexp.formats.tables import MAX_TITLE_LINES, SAMPLE_LINES, SEPARATORS, find_separator
from fastexp.formats.text import CR_ALONE, UTF16_BOMS, is_archive, utf16_error
from fastexp.support.errors import InputError

NUMBER_LIKE, ID_LIKE = re.compile(r"[-+]?[0-9.]+"), re.compile(r"[0-9a-fA-F]{1,16}")
REPAIR = "Repair it. In training, dataset.skip_bad_rows=true skips such rows."


class Problem(IntEnum):
    NONE = 0
    EMPTY_LABEL = 1
    LABEL = 2
    NUMBER = 3
    HEX = 4
    CUT = 5
    SHORT = 6
    LONG = 7


@dataclass(frozen=True)
class TextLayout:
    delimiter: bytes
    roles: tuple[int, ...]
    names: tuple[str, ...]
    skip_bytes: int = 0  # the BOM, title and header before the first row
    skip_lines: int = 0
    title_lines: int = 0

    @cached_property
    def min_fields(self) -> int:
        """The fewest fields that a line can have after its trailing tabs were trimmed."""
        needed = [place + 1 for place, role in enumerate(self.roles) if IGNORED < role < FIRST_ID]
        return max(needed) if self.delimiter == b"\t" else len(self.roles)

    def describe(self, number: int, line: bytes, place: int, problem: Problem) -> str:
        """Describe a bad line. `number` counts lines from 1, and `place` counts fields from 0."""
        fields = line.split(self.delimiter)
        value = repr(bare(fields[place]).decode(errors="replace")[:40]) if place < len(fields) else ""
        count = f"the line has {len(fields)} fields instead of {len(self.roles)}"
        faults = {
            Problem.EMPTY_LABEL: "the label is empty",
            Problem.LABEL: f"the label must be 0 or 1, not {value}",
            Problem.NUMBER: f"{value} is not plainly a 32-bit integer",
            Problem.HEX: f"{value} is not an id of 1 to 8 hex digits",
            Problem.CUT: f"the line seems to be cut off inside the id {value}",
        }
        aside = f", and {count}" if problem in faults and len(fields) != len(self.roles) else ""
        return f"{self._locate(number, place)}: {faults.get(problem, count)}{aside}"

    def unreadable(self, path: Path, number: int, chunk: Chunk) -> InputError:
        if chunk.is_damaged:  # The line is approximate, as a decompressor drops the output of a failed read.
            return InputError(f"{path}, at or after line {number}: {chunk.failure}.")
        return InputError(f"{path}, {self._locate(number, chunk.rest.count(self.delimiter))}: {chunk.failure}.")

    def _locate(self, number: int, place: int) -> str:
        name = f" ({self.names[place]})" if place < len(self.names) and self.names[place] else ""
        return f"line {number}, column {place + 1}{name}"


def bad_row(path: Path, description: str, *, is_typical: bool) -> InputError:
    if is_typical:
        return OtherLayout(
            path,
            f"{path}, {description}. Most of its first rows are bad too, so it seems to have another layout than "
            "Criteo's raw logs: a label of 0 or 1, 13 integers and 26 ids of up to 8 hex digits.",
        )
    return InputError(f"{path}, {description}. {REPAIR}")


def bare(field: bytes) -> bytes:
    field = field.strip(b" \r")
    return field[1:-1] if len(field) >= 2 and field[0] == field[-1] == ord('"') else field


def sniff_text(path: Path) -> TextLayout | None:
    """Detect the layout from the first lines. Return None if the file is not a click log."""
    chunk = next(read_chunks(path, size=2 * MAX_LINE_BYTES))
    sample = chunk.text.tobytes() or chunk.rest
    if is_archive(sample):  # A tar archive contains plain text, and would pass for a click log.
        return None
    if sample.startswith(UTF16_BOMS) and _layout(sample.decode("utf-16", errors="ignore").encode(), path):
        raise utf16_error(path)
    if b"\r" in sample.partition(b"\n")[0].strip() and _layout(sample.replace(b"\r", b"\n"), path):
        raise InputError(f"{path} {CR_ALONE}")
    layout = _layout(sample, path)
    if layout is None and chunk.is_damaged:
        raise TextLayout(b"\t", (), ()).unreadable(path, chunk.text.tobytes().count(b"\n") + 1, chunk)
    return layout


def _layout(sample: bytes, path: Path) -> TextLayout | None:
    start = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
    lines = sample[start:].split(b"\n")[:SAMPLE_LINES]
    if (separator := find_separator([line.decode(errors="replace") for line in lines])) not in SEPARATORS:
        return None
    delimiter = separator.encode()
    rows = [[bare(field).decode(errors="replace").strip() for field in line.split(delimiter)] for line in lines]

    for number, fields in enumerate(rows[:MAX_TITLE_LINES], 1):
        roles: tuple[int, ...] | None
        if len(fields) in (N_FIELDS - 1, N_FIELDS) and fields == [str(place) for place in range(len(fields))]:
            roles = tuple(range(N_FIELDS - len(fields), N_FIELDS))  # pandas numbers the columns that have no names.
        elif _is_row(fields):
            break
        else:
            roles = roles_of(fields, path)
        if roles:
            skip = start + sum(len(line) + 1 for line in lines[:number])
            return TextLayout(delimiter, roles, tuple(fields), skip, number, sum(map(any, rows[: number - 1])))

    data = [fields for fields in rows if _is_row(fields)]
    if not data:
        return None
    # Is there a label? Tabs may be trimmed, so the field count cannot tell. Without one, the ids start a field earlier.
    unlabelled = sum(
        len(fields) < N_FIELDS and bool(re.fullmatch("[0-9a-fA-F]{8}", fields[N_DENSE])) for fields in data
    )
    labelled = sum(len(fields) >= N_FIELDS or 0 < len(fields[N_DENSE]) < 8 for fields in data)
    if unlabelled == 0:  # Short or missing ids: only the first field can tell.
        unlabelled = (
            sum(len(fields) < N_FIELDS and fields[LABEL] not in ("0", "1", "0.0", "1.0") for fields in data) * 4
        )
    first = int(unlabelled > labelled)
    return TextLayout(delimiter, tuple(range(first, N_FIELDS)), STANDARD_NAMES[first:], start)


def _is_row(fields: list[str]) -> bool:
    values = [field for field in fields if field]
    texts = [value for value in values if not NUMBER_LIKE.fullmatch(value)]
    n_odd = sum(not ID_LIKE.fullmatch(text) for text in texts)
    return len(fields) >= FIRST_ID and len(texts) < len(values) and n_odd <= 0.3 * len(values)
