"""Parsing a source in blocks, on several threads, with a compiled parser for Criteo's own text."""

import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.datasets.click_logs import reference
from fastexp.datasets.click_logs.bags import padded
from fastexp.datasets.click_logs.blocks import CheckedRows, read_blocks
from fastexp.datasets.click_logs.settings import (
    BAD_ID,
    FIRST_DENSE,
    FIRST_ID,
    IGNORED,
    LABEL,
    MAX_DENSE,
    MISSING_DENSE,
    N_DENSE,
    N_FIELDS,
    N_IDS,
    NO_ID,
    NO_LABEL,
    Leniency,
    RawRows,
    Tally,
    slots_of,
)
from fastexp.datasets.click_logs.sources import Source
from fastexp.datasets.parallel import ordered_map
from fastexp.features.ids.counting import TILE_ROWS
from fastexp.features.ids.interning import Interner
from fastexp.features.ids.strings import Strings, buffers_of
from fastexp.formats.text import NEWLINE, Chunk, Observer, Text, read_chunks
from fastexp.kernels.jit import kernel, word_at

# Compiled parsers of a single field.
# Offsets into the text are unsigned, so numba skips its negative-index handling and can merge eight byte loads into
# one.

SPACE, CR, QUOTE, PLUS, MINUS, DOT, COMMA, ZERO, NINE, LOWER_A, LOWER_F = b' \r"+-.,09af'
EMPTY, INVALID = -(2**40), -(2**41)  # sentinels, outside the range of any valid field
MAX_DIGITS = 18
BYTES = 0x0101010101010101
TOP_BITS = np.uint64(0x80 * BYTES)


@kernel
def _within(word: Any, low: int, high: int) -> Any:
    """Set the top bit of each byte in [low, high]. A 7-bit value plus 128 - x carries into that bit iff it is >= x."""
    seven = word & ~TOP_BITS
    return (seven + u64(128 - low) * u64(BYTES)) & ~(seven + u64(127 - high) * u64(BYTES)) & ~word & TOP_BITS


@kernel
def hex_word(word: Any) -> tuple[Any, bool]:
    """Parse eight hex digits without branching. Return their value and whether all are valid."""
    letters = _within(word | u64(0x20 * BYTES), LOWER_A, LOWER_F)
    is_valid = (letters | _within(word, ZERO, NINE)) == TOP_BITS
    word = (word & u64(0x0F * BYTES)) + (letters >> u64(7)) * u64(9)
    return _join_digits(word, 16), is_valid


@kernel
def field_length(word: Any, delimiter: int) -> Any:
    """Return the offset of the word's first delimiter, or 7. Parsing the next field waits on this, so keep it short."""
    marked = word ^ u64(delimiter) * u64(BYTES)
    return u64(trailing_zeros((marked - u64(BYTES)) & ~marked & TOP_BITS | u64(1 << 63))) >> u64(3)


@kernel
def decimal_word(word: Any, length: Any) -> tuple[Any, bool]:
    """Parse the word's first `length` (0 to 7) bytes without branching. Return the integer and whether it is valid."""
    is_negative = word & u64(0xFF) == MINUS
    digits = (word ^ u64(ZERO * BYTES) ^ u64(is_negative * (MINUS ^ ZERO))) << u64(8) << (u64(7) - length) * u64(8)
    is_valid = (digits + u64((127 - 9) * BYTES) | digits) & TOP_BITS == 0
    value = _join_digits(digits, 10)
    return -value if is_negative else value, is_valid & (length > is_negative)


@kernel
def _join_digits(word: Any, base: int) -> Any:
    """Combine eight digits into a number: in pairs, then fours, then all eight, with one multiplication each."""
    word = (word * u64(base * 2**8 + 1) >> u64(8)) & u64(0x00FF00FF00FF00FF)
    word = (word * u64(base * base * 2**16 + 1) >> u64(16)) & u64(0x0000FFFF0000FFFF)
    return np.int64(word * u64(base * base * base * base * 2**32 + 1) >> u64(32))


@kernel
def bare_field(text: Text, at: Any, delimiter: int) -> tuple[Any, Any, Any]:
    """Return the start and stop of the field without its spaces and quotes, and the offset of its delimiter."""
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
def hex_id(text: Text, first: Any, stop: Any) -> Any:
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
    return value


@kernel
def number(text: Text, first: Any, stop: Any) -> Any:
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


# The compiled line parser. `reference.parse_line` says which lines it accepts.
# Nearly every line takes the fast path, `_plain_line`, which reads eight bytes at a time without branching on values.
# Any other line is parsed again by `_any_line`, byte by byte.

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


def parse(
    source: Source,
    leniency: Leniency,
    tally: Tally,
    pool: Executor,
    ahead: int,
    interners: Sequence[Interner] = (),
    observe: Observer = len,
) -> Iterator[RawRows]:
    """Yield the good rows. Ids that are not Criteo's become codes, from an interner for each column."""
    jobs: Iterator[Callable[[], tuple[RawRows, Tally]]]
    if source.is_read_by_line:
        chunks = read_chunks(source.path, source.table.skip_lines, observe, count=count)
        jobs = (partial(parse_chunk, chunk, source, leniency) for chunk in chunks)
    else:
        blocks = read_blocks(source, leniency, parse_hex, observe)
        jobs = (partial(_as_raw_rows, block, source, interners) for block in blocks)
    for rows, own in ordered_map(pool, operator.call, jobs, ahead):
        tally.add(own)
        if own.rows:
            yield rows


def parse_chunk(chunk: Chunk, source: Source, leniency: Leniency) -> tuple[RawRows, Tally]:
    """Parse Criteo's text. The reference says what is wrong with a line that the kernel has passed over."""
    # A row takes at least one byte per field. The extra slot is for a bad line, which writes after the last row.
    room = min(chunk.n_lines, len(chunk.text) // source.min_fields + 1)
    labels, dense = np.empty(room, np.int8), np.empty((room, N_DENSE), np.int32)
    rows = RawRows(labels, dense, np.empty((N_IDS, room), np.uint32), np.empty(room, np.uint32))
    roles, others = np.array(source.roles, np.int8), np.empty((chunk.n_lines, 3), np.int64)
    options = ord(source.table.separator), source.min_fields, chunk.unterminated, leniency.empty_label_is_zero
    n_rows, n_trimmed, minimum = parse_lines(chunk.text, roles, *options, rows, others, make_words())
    tally = Tally(n_rows, trimmed=n_trimmed, minimum=minimum)
    for k, start, end in others[: chunk.n_lines - n_rows].tolist():
        line, is_whole = chunk.text[start:end].tobytes(), k + 1 < chunk.n_lines or not chunk.unterminated
        if tally.bad and not reference.is_no_row(source, line, leniency, Tally()):
            tally.bad += 1
        elif reference.read_line(source, chunk.first_line + k, line, is_whole, leniency, tally):
            raise AssertionError(f"The two parsers disagree on {line!r}.")
    return rows.select(slice(n_rows)), tally


def parse_hex(strings: Strings) -> NDArray[np.int64]:
    values = np.empty(len(strings), np.int64)
    _parse_hex(*buffers_of(strings), values)
    return values


def _as_raw_rows(
    read: Callable[[], CheckedRows], source: Source, interners: Sequence[Interner]
) -> tuple[RawRows, Tally]:
    labels, values, columns, tally = read()
    sizes = tally.bag_sizes or [1] * len(columns)
    ids, missing = np.empty((sum(sizes), tally.rows), np.uint32), np.zeros(tally.rows, np.uint32)
    for k, (name, column, slots) in enumerate(zip(source.columns.categorical, columns, slots_of(sizes), strict=True)):
        where = f"{source.path}: the column {name}"
        if source.is_criteos and source.has_bags:
            ids[slots] = column.T
        elif source.is_criteos:
            _copy_ids(column, k, ids[k], missing)
        elif name in (source.columns.multi_hot or ()):
            ids[slots] = padded(column, interners[k].add_ids(column.flatten(), where)).T
        else:
            ids[slots] = interners[k].add_ids(column, where)
    if source.has_floats:
        return RawRows(labels, values.T.astype(np.float32, order="C"), ids, missing, tuple(tally.bag_sizes)), tally
    dense = np.empty(values.shape[::-1], np.int32)
    tally.minimum = _copy_integers(np.ascontiguousarray(values), dense)
    return RawRows(labels, dense, ids, missing), tally


@kernel
def _parse_hex(text: Text, offsets: NDArray[np.int64], values: NDArray[np.int64]) -> None:
    for k in range(len(values)):
        first, stop = u64(offsets[k]), u64(offsets[k + 1])
        if stop - first == u64(8):
            value, is_valid = hex_word(word_at(text, first))
        else:
            value = NO_ID if first == stop else hex_id(text, first, stop)
            is_valid = value != INVALID
        values[k] = value if is_valid else BAD_ID


@kernel
def _copy_ids(values: NDArray[np.int64], bit: int, ids: NDArray[np.uint32], missing: NDArray[np.uint32]) -> None:
    for k in range(len(ids)):
        is_missing = np.uint32(values[k] >> 63)  # All bits or none.
        ids[k] = np.uint32(values[k]) & ~is_missing
        missing[k] |= is_missing & np.uint32(1 << bit)


@kernel
def _copy_integers(values: NDArray[np.float64], dense: NDArray[np.int32]) -> int:
    """Transpose them, and return the least, with a missing value counted as 0."""
    for start in range(0, len(dense), TILE_ROWS):
        tile = dense[start : start + TILE_ROWS]
        for column in range(len(values)):
            own = values[column, start : start + TILE_ROWS]
            for row in range(len(tile)):
                tile[row, column] = np.int32(own[row] if own[row] > MISSING_DENSE else np.float64(MISSING_DENSE))
    return least_dense(dense)
