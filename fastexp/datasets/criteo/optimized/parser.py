"""The compiled parser. `inputs/text.py` says which lines it accepts.

Places in the text are unsigned, which spares numba its handling of negative indices and lets eight loads become one.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.datasets.criteo.inputs.chunks import NEWLINE, Chunk, read_chunks
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.text import Problem, TextLayout, bad_row
from fastexp.datasets.criteo.rows import (
    FIRST_DENSE,
    FIRST_ID,
    IGNORED,
    LABEL,
    MAX_DENSE,
    MISSING_DENSE,
    N_DENSE,
    N_IDS,
    NO_LABEL,
    Leniency,
    RawRows,
    Tally,
)
from fastexp.support.jit import kernel
from fastexp.support.threads import ordered_map

SPACE, CR, QUOTE, PLUS, MINUS, DOT, COMMA, ZERO, NINE, LOWER_A, LOWER_F = b' \r"+-.,09af'
EMPTY, INVALID = -(2**40), -(2**41)
"""What a field's value can be, other than a number."""
MAX_DIGITS = 18
BYTES = 0x0101010101010101

Text = NDArray[np.uint8]


class _Report(NamedTuple):
    lines: int
    rows: int
    blank: int
    trimmed: int
    bad: int
    minimum: int
    first_bad: tuple[int, int, int, int, int]
    """Its line's number, start and end, its field's place, and the problem."""


def parse_text(
    source: Source, leniency: Leniency, tally: Tally, pool: Executor, ahead: int, observe: Callable[[Any], object] = len
) -> Iterator[RawRows]:
    layout = source.layout
    assert isinstance(layout, TextLayout)
    chunks = read_chunks(source.path, layout.skip_bytes, observe)
    lines = layout.skip_lines
    for chunk, rows, report in ordered_map(pool, partial(parse_chunk, layout=layout, leniency=leniency), chunks, ahead):
        if report.bad and not tally.bad:
            number, start, end, place, problem = report.first_bad
            tally.first_bad = layout.describe(lines + number, chunk.text[start:end].tobytes(), place, Problem(problem))
            if not leniency.skip_bad_rows:
                raise bad_row(source.path, tally.first_bad)
        lines += report.lines
        if chunk.failure:
            raise layout.unreadable(source.path, lines + 1, chunk)
        tally.rows += report.rows
        tally.blank += report.blank
        tally.trimmed += report.trimmed
        tally.bad += report.bad
        tally.minimum = min(tally.minimum, report.minimum)
        if report.rows:
            yield rows


def parse_chunk(chunk: Chunk, layout: TextLayout, leniency: Leniency) -> tuple[Chunk, RawRows, _Report]:
    # A row takes at least a byte a field. A bad line writes to the place after the last row.
    room = min(_count_lines(chunk.text), len(chunk.text) // layout.min_fields + 1)
    rows = RawRows(
        np.empty(room, np.int8),
        np.empty((room, N_DENSE), np.int32),
        np.empty((N_IDS, room), np.uint32),
        np.empty(room, np.uint32),
    )
    roles = np.array(layout.roles, np.int8)
    options = (layout.delimiter[0], layout.min_fields, chunk.unterminated, leniency.empty_label_is_zero)
    report = _Report(*_parse_lines(chunk.text, roles, *options, *rows))
    return chunk, rows.select(slice(report.rows)), report


@kernel
def _count_lines(text: Text) -> int:
    count = 0
    for k in range(len(text)):
        count += text[k] == NEWLINE
    return count


@kernel
def _parse_lines(
    text: Text,
    roles: NDArray[np.int8],
    delimiter: int,
    min_fields: int,
    unterminated: bool,
    empty_label_is_zero: bool,
    labels: NDArray[np.int8],
    dense: NDArray[np.int32],
    ids: NDArray[np.uint32],
    missing_ids: NDArray[np.uint32],
) -> tuple[int, int, int, int, int, int, tuple[int, int, int, int, int]]:
    n_lines = n_rows = n_blank = n_trimmed = n_bad = 0
    minimum, first_bad = MAX_DENSE, (0, 0, 0, 0, 0)
    at, end = u64(0), u64(len(text))
    while at < end:
        n_lines += 1
        start = ahead = at
        while text[ahead] == delimiter or text[ahead] == SPACE or text[ahead] == CR:
            ahead += u64(1)
        if text[ahead] == NEWLINE:
            n_blank += 1
            at = ahead + u64(1)
            continue

        row, label, missing, least = u64(n_rows), NO_LABEL, 0, MAX_DENSE
        problem, place, role, value, n_short_ids, is_short_id = Problem.NONE.value, 0, IGNORED, EMPTY, 0, False
        while True:
            role, is_short_id = roles[u64(place)], False
            if role >= FIRST_ID:
                value = _eight_hex_digits(text, at) if at + u64(8) < end else INVALID
                if value != INVALID and (text[at + u64(8)] == delimiter or text[at + u64(8)] == NEWLINE):
                    at += u64(8)
                elif text[at] == delimiter:
                    value = EMPTY
                else:
                    first, stop, at = _field(text, at, delimiter)
                    value = _hex_id(text, first, stop)
                    is_short_id = value >= 0 and stop - first < u64(8)
                    n_short_ids += is_short_id
                    if value == INVALID:
                        problem = Problem.HEX.value
                        break
                missing |= (value == EMPTY) << (role - FIRST_ID)
                ids[u64(role - FIRST_ID), row] = max(value, 0)
            elif role == IGNORED:
                first, stop, at = _field(text, at, delimiter)
                value = EMPTY if first == stop else 0
            else:
                value, ahead = 0, at
                while u64(text[ahead] - ZERO) < u64(10):
                    value = value * 10 + (text[ahead] - ZERO)
                    ahead += u64(1)
                if text[ahead] == delimiter and ahead - at < u64(10):
                    value, at = value if ahead > at else EMPTY, ahead
                else:
                    first, stop, at = _field(text, at, delimiter)
                    value = _number(text, first, stop)
                if role == LABEL:
                    label = max(value, 0)
                    if value != 0 and value != 1 and not (value == EMPTY and empty_label_is_zero):
                        problem = Problem.EMPTY_LABEL.value if value == EMPTY else Problem.LABEL.value
                        break
                elif value == INVALID:
                    problem = Problem.NUMBER.value
                    break
                else:
                    dense[row, u64(role - FIRST_DENSE)] = max(value, MISSING_DENSE)
                    least = min(least, 0 if value == EMPTY else value)
            if text[at] == NEWLINE:
                break
            place, at = place + 1, at + u64(1)
            if place == len(roles):
                problem = Problem.LONG.value
                break

        is_short = place + 1 < len(roles)
        if problem == Problem.NONE.value:
            is_open = unterminated and at + u64(1) == end
            if is_short and (place + 1 < min_fields or value == EMPTY or (is_open and role < FIRST_ID)):
                problem, place = Problem.SHORT.value, place + 1
            elif (is_short or is_open) and is_short_id and n_short_ids == 1:
                problem = Problem.CUT.value
        if problem == Problem.NONE.value:
            for role in roles[place + 1 :]:
                if role >= FIRST_ID:
                    ids[u64(role - FIRST_ID), row] = 0
                    missing |= 1 << (role - FIRST_ID)
            labels[row], missing_ids[row], minimum = label, missing, min(minimum, least)
            n_rows += 1
            n_trimmed += is_short
        else:
            while text[at] != NEWLINE:
                at += u64(1)
            if not n_bad:
                first_bad = (n_lines, np.int64(start), np.int64(at), place, problem)
            n_bad += 1
        at += u64(1)
    return n_lines, n_rows, n_blank, n_trimmed, n_bad, minimum, first_bad


@kernel
def _eight_hex_digits(text: Text, at: Any) -> Any:
    """Checks and decodes all eight at once, as the bytes of one word."""
    word = u64(0)
    for k in range(8):
        word = word << u64(8) | u64(text[at + u64(k)])
    # Adding 128 - x to a byte below 128 sets its top bit exactly if it is at least x.
    lower = word | u64(0x20 * BYTES)
    digits = (word + u64((128 - ZERO) * BYTES)) & ~(word + u64((127 - NINE) * BYTES))
    letters = (lower + u64((128 - LOWER_A) * BYTES)) & ~(lower + u64((127 - LOWER_F) * BYTES))
    if ((digits | letters) & ~word) >> u64(7) & u64(BYTES) != u64(BYTES):
        return INVALID
    word = (word & u64(0x0F * BYTES)) + (letters >> u64(7) & u64(BYTES)) * u64(9)
    word = (word | word >> u64(4)) & u64(0x00FF00FF00FF00FF)
    word = (word | word >> u64(8)) & u64(0x0000FFFF0000FFFF)
    return np.int64((word | word >> u64(16)) & u64(0xFFFFFFFF))


@kernel
def _field(text: Text, at: Any, delimiter: int) -> tuple[Any, Any, Any]:
    """Where the field's bare content starts and stops, and where the field ends."""
    end = at
    while text[end] != delimiter and text[end] != NEWLINE:
        end += u64(1)
    first, stop = at, end
    while first < stop and (text[first] == SPACE or text[first] == CR):
        first += u64(1)
    while first < stop and (text[stop - u64(1)] == SPACE or text[stop - u64(1)] == CR):
        stop -= u64(1)
    if stop - first >= u64(2) and text[first] == QUOTE and text[stop - u64(1)] == QUOTE:
        return first + u64(1), stop - u64(1), end
    return first, stop, end


@kernel
def _hex_id(text: Text, first: Any, stop: Any) -> Any:
    if stop - first > u64(8):
        return INVALID
    value = 0
    for at in range(first, stop):
        if ZERO <= text[at] <= NINE:
            value = value * 16 + (text[at] - ZERO)
        elif LOWER_A <= text[at] | 0x20 <= LOWER_F:
            value = value * 16 + ((text[at] | 0x20) - LOWER_A + 10)
        else:
            return INVALID
    return value if first < stop else EMPTY


@kernel
def _number(text: Text, first: Any, stop: Any) -> Any:
    if first == stop:
        return EMPTY
    start = at = first + u64(text[first] == PLUS or text[first] == MINUS)
    value = 0
    while at < stop and ZERO <= text[at] <= NINE:
        value = value * 10 + (text[at] - ZERO)
        at += u64(1)
    if at == start or at - start > u64(MAX_DIGITS) or value > MAX_DENSE:
        return INVALID
    if at < stop:
        n_zeros = stop - at - u64(1)
        if (text[at] != DOT and text[at] != COMMA) or n_zeros == u64(0) or n_zeros == u64(3):
            return INVALID
        for zero in range(at + u64(1), stop):
            if text[zero] != ZERO:
                return INVALID
    return -value if text[first] == MINUS else value
