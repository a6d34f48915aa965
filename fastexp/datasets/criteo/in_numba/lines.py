"""The compiled line parser. `reference.parse_line` says which lines it accepts.

Nearly every line takes the fast path, `_plain_line`, which reads eight bytes at a time without branching on values.
Any other line is parsed again by `_any_line`, byte by byte.
"""

from typing import Any

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.datasets.criteo.in_numba.fields import (
    BYTES,
    CR,
    EMPTY,
    INVALID,
    ZERO,
    bare_field,
    decimal_word,
    field_length,
    hex_id,
    hex_word,
    number,
)
from fastexp.datasets.criteo.rows import (
    FIRST_DENSE,
    FIRST_ID,
    IGNORED,
    LABEL,
    MAX_DENSE,
    MISSING_DENSE,
    N_DENSE,
    N_FIELDS,
    N_IDS,
    NO_LABEL,
    RawRows,
)
from fastexp.formats.text import NEWLINE, Text
from fastexp.kernels.jit import kernel, word_at

PLAIN_LINE_REACH = 9 * N_FIELDS + 8  # how many bytes past a line's start `_plain_line` may read

Roles = NDArray[np.int8]
Words = NDArray[np.uint64]


def make_words() -> Words:
    """Allocate scratch for one line's ids, as text and as numbers, padded with valid ids to whole SIMD vectors."""
    return np.full((2, 32), ZERO * BYTES, np.uint64)


@kernel
def count(text: Text, byte: int) -> int:
    """Count a byte. NumPy takes twice as long, and after ISA-L has inflated gzip, eight times."""
    total = 0
    for start in range(0, len(text), 128):
        n_here, part = np.uint8(0), text[start : start + 128]  # An 8-bit sum fills the most SIMD lanes.
        for k in range(len(part)):
            n_here = np.uint8(n_here + (part[k] == np.uint8(byte)))
        total += np.int64(n_here)  # type: ignore[assignment]
    return total


@kernel
def parse_lines(
    text: Text,
    roles: Roles,
    delimiter: int,
    min_fields: int,
    unterminated: bool,
    empty_label_is_zero: bool,
    rows: RawRows,
    others: NDArray[np.int64],
    words: Words,
) -> tuple[int, int, int]:
    """Fill `rows` from its start, and `others` with the number from 0, the start and the end of each other line.

    Return the number of rows, how many of them were trimmed, and their smallest dense value.
    """
    is_standard = len(roles) == N_FIELDS
    for place, role in enumerate(roles):
        is_standard &= role == place
    n_rows = n_others = n_trimmed = 0
    at, end = u64(0), u64(len(text))
    while at < end:
        start, is_row = at, False
        if is_standard and at + u64(PLAIN_LINE_REACH) <= end:
            at, is_row = _plain_line(text, start, delimiter, rows, u64(n_rows), words)
        if not is_row:
            at = start
            while text[at] != NEWLINE:
                at += u64(1)
            rules = (delimiter, min_fields, unterminated and at + u64(1) == end, empty_label_is_zero)
            n_fields = _any_line(text, start, roles, rules, rows, u64(n_rows))
            is_row = n_fields > 0
            n_trimmed += 0 < n_fields < len(roles)
        if is_row:
            n_rows += 1
        else:
            others[n_others, 0], others[n_others, 1], others[n_others, 2] = n_rows + n_others, start, at
            n_others += 1
        at += u64(1)

    return n_rows, n_trimmed, least_dense(rows.dense[:n_rows])


@kernel
def least_dense(dense: NDArray[np.int32]) -> int:
    """Return the smallest value, with a missing one counted as 0."""
    minimum = np.int32(MAX_DENSE)
    for value in dense.flat:
        minimum = min(minimum, np.int32(0) if value == MISSING_DENSE else value)
    return int(minimum)


@kernel
def _plain_line(text: Text, at: Any, delimiter: int, rows: RawRows, row: Any, words: Words) -> tuple[Any, bool]:
    """Parse a standard line: a label, integers of up to 7 characters and 8-digit ids. Return its end, and success."""
    rows.labels[row] = text[at] & 1
    is_plain = text[at] & ~1 == ZERO
    at += u64(1)
    for column in range(N_DENSE):
        is_plain &= text[at] == delimiter
        word = word_at(text, at + u64(1))
        length = field_length(word, delimiter)
        value, is_number = decimal_word(word, length)
        rows.dense[row, column] = value if length else MISSING_DENSE
        is_plain &= is_number | (length == 0)
        at += length + u64(1)
    missing = 0
    for column in range(N_IDS):
        is_plain &= text[at] == delimiter
        word = word_at(text, at + u64(1))
        is_present = text[at + u64(1)] != delimiter if column < N_IDS - 1 else text[at + u64(1)] > CR
        words[0, column] = word if is_present else u64(ZERO * BYTES)
        missing |= (not is_present) << column
        at += u64(9 if is_present else 1)
    n_invalid = 0
    for column in range(words.shape[1]):  # On its own, this loop is vectorised.
        words[1, column], is_valid = hex_word(words[0, column])
        n_invalid += not is_valid
    for column in range(N_IDS):
        rows.ids[column, row] = words[1, column]
    is_plain &= n_invalid == 0
    rows.missing_ids[row] = missing
    at += u64(text[at] == CR)
    return at, is_plain and text[at] == NEWLINE


@kernel
def _any_line(text: Text, at: Any, roles: Roles, rules: tuple[int, int, bool, bool], rows: RawRows, row: Any) -> int:
    """Parse any line. Return its number of fields, or 0 if it is no good row."""
    delimiter, min_fields, is_unterminated, empty_label_is_zero = rules
    rows.labels[row], rows.missing_ids[row] = NO_LABEL, 2**N_IDS - 1
    rows.ids[:, row] = 0
    place = n_short_ids = 0
    while True:
        role, is_short_id = roles[place], False
        first, stop, at = bare_field(text, at, delimiter)
        if role >= FIRST_ID and first < stop:
            value = hex_id(text, first, stop)
            if value == INVALID:
                return 0
            rows.ids[role - FIRST_ID, row] = value
            rows.missing_ids[row] ^= 1 << (role - FIRST_ID)
            is_short_id = stop - first < u64(8)
            n_short_ids += is_short_id
        elif role == LABEL:
            value = number(text, first, stop)
            if value not in (0, 1) and not (value == EMPTY and empty_label_is_zero):
                return 0
            rows.labels[row] = value == 1
        elif IGNORED < role < FIRST_ID:
            value = number(text, first, stop)
            if value == INVALID:
                return 0
            rows.dense[row, role - FIRST_DENSE] = MISSING_DENSE if value == EMPTY else value
        if text[at] == NEWLINE:
            break
        place, at = place + 1, at + u64(1)
        if place == len(roles):
            return 0

    is_short = place + 1 < len(roles)
    if is_short and (place + 1 < min_fields or first == stop or (is_unterminated and role < FIRST_ID)):
        return 0
    if (is_short or is_unterminated) and is_short_id and n_short_ids == 1:
        return 0
    return place + 1
