"""Parsing a source in blocks, on several threads."""

import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.datasets.criteo import reference
from fastexp.datasets.criteo.in_numba.fields import INVALID, hex_id, hex_word
from fastexp.datasets.criteo.in_numba.lines import count, least_dense, make_words, parse_lines
from fastexp.datasets.criteo.inputs.blocks import CheckedRows, read_blocks
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.rows import BAD_ID, MISSING_DENSE, N_DENSE, N_IDS, NO_ID, Leniency, RawRows, Tally
from fastexp.datasets.parallel import ordered_map
from fastexp.features.ids.counting import TILE_ROWS
from fastexp.features.ids.interning import Interner
from fastexp.features.ids.strings import Strings, buffers_of
from fastexp.formats.text import Chunk, Observer, Text, read_chunks
from fastexp.kernels.jit import kernel, word_at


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
    ids, missing = np.empty((len(columns), tally.rows), np.uint32), np.zeros(tally.rows, np.uint32)
    for k, column in enumerate(columns):
        if source.is_criteos:
            _copy_ids(column, k, ids[k], missing)
        else:
            ids[k] = interners[k].add_ids(column, f"{source.path}: the column {source.columns.categorical[k]}")
    if source.has_floats:
        return RawRows(labels, values.T.astype(np.float32, order="C"), ids, missing), tally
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
