"""Ids as text. An integer is its decimal digits, so that 17 in Parquet and 17 in a CSV file are one id."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastexp.formats.cells import by_presence, places_of
from fastexp.support.errors import InputError

Strings = Any
"""An Arrow array of `string` or `large_string`, without nulls. A missing id is the empty string."""
END = 0xFF  # No UTF-8 text holds this byte.
EXACT_BELOW = {"halffloat": 2**11, "float": 2**24, "double": 2**53}


def as_strings(column: Any, where: str) -> Strings:
    """Convert an Arrow array of any plain type. `where` starts the message if that would merge distinct ids.

    A dictionary array with many repeats stays one, of strings, so that each is hashed once.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        if 2 * len(column.dictionary) > len(column):
            return as_strings(column.dictionary_decode(), where)
        words = as_strings(column.dictionary, where)
        words = pa.concat_arrays([pa.array([""], words.type), words])
        return pa.DictionaryArray.from_arrays(places_of(column), words, safe=False)
    if pa.types.is_floating(column.type):
        column = _from_floats(column, where)
    elif pa.types.is_decimal(column.type) or pa.types.is_temporal(column.type):
        column = _without_precision(column)
    try:
        return _without_nulls(column if column.type == pa.string() else column.cast(pa.large_string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{where}: each cell must be one id, as UTF-8 text or a number; not {column.type}.") from error


def _without_nulls(strings: Any) -> Strings:
    """Replace nulls with empty strings."""
    # A null nearly always spans no bytes. Then it is the empty string already, and nothing need be copied.
    if not strings.null_count:
        return strings
    bare = pa.Array.from_buffers(strings.type, len(strings), [None, *strings.buffers()[1:]], offset=strings.offset)
    spans_bytes = (np.asarray(pc.binary_length(bare)) * by_presence(strings, True, False)).any()
    return pc.fill_null(strings, "") if spans_bytes else bare


def _from_floats(column: Any, where: str) -> Strings:
    # pandas turns integers into floats as soon as one is missing.
    values = np.asarray(column.cast(pa.float64()))
    if (np.abs(values) >= EXACT_BELOW[str(column.type)]).any():
        raise InputError(
            f"{where}: the ids are floats, and so large that they have been rounded. "
            "Read and write them as integers or as text."
        )
    is_whole = values == np.floor(values)
    whole = pa.array(np.where(is_whole, values, 0).astype(np.int64), mask=np.isnan(values)).cast(pa.string())
    return pc.if_else(is_whole | np.isnan(values), whole, column.cast(pa.string()))


def _without_precision(column: Any) -> Strings:
    """Spell equal decimals or times alike, whatever the scale, unit and time zone of their type."""
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    elif pa.types.is_duration(column.type):
        column = column.cast(pa.duration("ns"))
    return pc.replace_substring_regex(column.cast(pa.string()), r"(?:\.0+|(\.[0-9]*[1-9])0+)(Z?)$", r"\1\2")


def buffers_of(strings: Strings) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the bytes, and the n + 1 offsets into them."""
    _, offsets, text = strings.buffers()
    offsets = np.frombuffer(offsets, np.int32 if strings.type == pa.string() else np.int64)
    offsets = offsets[strings.offset : strings.offset + len(strings) + 1].astype(np.int64)
    own = np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]]
    own.flags.writeable = False  # Some buffers are and some are not, and numba would compile for both.
    offsets -= offsets[0]
    return own, offsets


def from_buffers(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> Strings:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def pack(strings: Strings) -> NDArray[np.uint8]:
    """Join the strings into one array for a store or a checkpoint, each followed by `END`."""
    text, offsets = buffers_of(strings)
    return np.insert(text, offsets[1:], END)


def unpack(packed: NDArray[np.uint8]) -> Strings:
    ends = np.flatnonzero(packed == END)
    return from_buffers(packed[packed != END], np.concatenate([[0], ends - np.arange(len(ends))]))
