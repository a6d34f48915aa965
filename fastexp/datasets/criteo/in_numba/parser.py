"""Parsing a text file in chunks, on several threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastexp.datasets.criteo.in_numba.lines import count_lines, make_words, parse_lines
from fastexp.datasets.criteo.inputs.chunks import Chunk, read_chunks
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.text import Problem, TextLayout, bad_row
from fastexp.datasets.criteo.reference import is_mostly_bad
from fastexp.datasets.criteo.rows import N_DENSE, N_IDS, Leniency, RawRows, Tally
from fastexp.datasets.parallel import ordered_map


class _Report(NamedTuple):
    lines: int
    rows: int
    blank: int
    trimmed: int
    bad: int
    minimum: int
    first_bad: tuple[int, int, int, int, int]  # line number, start offset, end offset, field index, problem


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
                raise bad_row(source.path, tally.first_bad, is_typical=is_mostly_bad(source, layout, leniency))
        lines += report.lines
        if chunk.failure:
            raise layout.unreadable(source.path, lines + 1, chunk)
        tally.add(Tally(report.rows, report.blank, report.trimmed, report.bad, minimum=report.minimum))
        if report.rows:
            yield rows


def parse_chunk(chunk: Chunk, layout: TextLayout, leniency: Leniency) -> tuple[Chunk, RawRows, _Report]:
    # A row takes at least one byte per field. The extra slot is for a bad line, which writes after the last row.
    room = min(count_lines(chunk.text), len(chunk.text) // layout.min_fields + 1)
    rows = RawRows(
        np.empty(room, np.int8),
        np.empty((room, N_DENSE), np.int32),
        np.empty((N_IDS, room), np.uint32),
        np.empty(room, np.uint32),
    )
    roles = np.array(layout.roles, np.int8)
    options = (layout.delimiter[0], layout.min_fields, chunk.unterminated, leniency.empty_label_is_zero)
    report = _Report(*parse_lines(chunk.text, roles, *options, rows, make_words()))
    return chunk, rows.select(slice(report.rows)), report
