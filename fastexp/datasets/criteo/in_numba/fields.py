"""Compiled parsers of a single field.

Offsets into the text are unsigned, so numba skips its negative-index handling and can merge eight byte loads into one.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64 as u64

from fastexp.datasets.criteo.rows import MAX_DENSE
from fastexp.formats.text import NEWLINE, Text
from fastexp.kernels.jit import kernel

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
