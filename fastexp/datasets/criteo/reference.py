"""Preparation in plain Python: lists of rows in memory, and a dict for each column."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import psutil

from fastexp.datasets.criteo.inputs.arrays import ArrayLayout, read_arrays
from fastexp.datasets.criteo.inputs.chunks import read_chunks
from fastexp.datasets.criteo.inputs.header import TableLayout
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.text import Problem, TextLayout, bad_row, bare
from fastexp.datasets.criteo.output import ColumnVocabulary, Output
from fastexp.datasets.criteo.rows import (
    FIRST_DENSE,
    FIRST_ID,
    FIRST_INDEX,
    IGNORED,
    LABEL,
    MAX_DENSE,
    MISSING_DENSE,
    MISSING_INDEX,
    N_FIELDS,
    NO_LABEL,
    UNKNOWN_INDEX,
    Leniency,
    RawRows,
    Rows,
    Tally,
)
from fastexp.datasets.criteo.settings import SEPARATE_MISSING_DENSE, Encoding, Plan, Settings
from fastexp.datasets.splits import SPLITS
from fastexp.formats.tables import SAMPLE_LINES
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress

# "1.0" is accepted, but not "1.000", which could mean a thousand.
NUMBER = re.compile(rb"([-+]?[0-9]{1,18})(?:[.,](?:0{1,2}|0{4,}))?")
HEX_ID = re.compile(rb"[0-9a-fA-F]{1,8}")
MEMORY_PER_CELL, MEMORY_PER_TABLE_CELL = 62, 110


class Row(NamedTuple):
    label: int
    dense: Sequence[float | None]
    ids: Sequence[int | str | None]


class BadLine(Exception):
    """Raised with the index of the bad field and its `Problem`."""


def prepare(output: Output, sources: Sequence[Source], settings: Settings, leniency: Leniency) -> dict[str, int]:
    files, tallies, plan = _read_files(sources, settings, leniency)
    shifts = list(map(settings.encoding.dense_shift, plan.day_minima(tallies)))
    splits = {
        split: [(files[file][k], shifts[file]) for file, rows in plan.pieces(split) for k in rows] for split in SPLITS
    }

    vocabulary: list[ColumnVocabulary] = []
    indices: list[dict[int | str, int]] = []
    if settings.encoding.remap:
        for column, threshold in enumerate(settings.thresholds):
            keys = (_key(row.ids[column], settings.encoding) for split in plan.fitted for row, _ in splits[split])
            counts = Counter(key for key in keys if key is not None)  # Ordered by first appearance.
            kept = {key: count for key, count in counts.items() if count >= threshold}
            indices.append({key: FIRST_INDEX + place for place, key in enumerate(kept)})
            ids = _as_array(list(kept), settings.encoding)
            vocabulary.append(ColumnVocabulary(ids, np.array(list(kept.values()), np.uint32), len(counts)))

    if settings.shuffle_seed is not None:
        order = _permutation(len(splits["train"]), settings.shuffle_seed, settings.like_torchrec)
        splits["train"] = [splits["train"][k] for k in order]
    has_floats = any(source.has_floats for source in sources)
    for split, rows in splits.items():
        output.append(split, _encode(rows, settings.encoding, indices, has_floats))
    return output.finish(sources, tallies, plan, vocabulary)


def check_fits_in_memory(sources: Sequence[Source], limit: int | None) -> None:
    n_rows = sum(map(_estimate_rows, sources))
    n_rows = min(n_rows, len(SPLITS) * (limit or n_rows))
    layout = sources[0].layout
    is_table = isinstance(layout, TableLayout)
    per_row = MEMORY_PER_TABLE_CELL * (max(layout.roles) + 4) if is_table else MEMORY_PER_CELL * N_FIELDS
    if (needed := n_rows * per_row) > (available := psutil.virtual_memory().available):
        raise InputError(
            f"The reference would hold about {n_rows:,} rows in {needed / 2**30:,.1f} GiB, but only "
            f"{available / 2**30:,.1f} are free. Compare on fewer rows with dataset.limit."
        )


def _estimate_rows(source: Source) -> int:
    """Extrapolate from the number of lines in the first chunk and the bytes that they take on disk."""
    if isinstance(source.layout, ArrayLayout) or (isinstance(source.layout, TableLayout) and not source.layout.text):
        return source.layout.n_rows
    sizes: list[int] = []
    sample = next(read_chunks(source.path, observe=lambda block: sizes.append(len(block))))
    return source.n_bytes * sample.text.tobytes().count(b"\n") // max(sum(sizes), 1)


def _read_files(
    sources: Sequence[Source], settings: Settings, leniency: Leniency
) -> tuple[list[dict[int, Row]], list[Tally], Plan]:
    """Read each file into a dict by row number. With a limit, count the rows first and keep only those needed."""
    wanted: list[Callable[[int], bool]] = [lambda _: True] * len(sources)
    if settings.limit:
        counts = [sum(1 for _ in read_rows(source, leniency, Tally(), lambda _: False)) for source in sources]
        pieces = [piece for split in SPLITS for piece in Plan(counts, settings).pieces(split)]
        wanted = [{k for f, rows in pieces if f == file for k in rows}.__contains__ for file in range(len(sources))]

    needs_minimum = settings.encoding.dense_transform == "torchrec"
    tallies = [Tally() for _ in sources]
    files: list[dict[int, Row]] = [{} for _ in sources]
    with progress("Reading rows", None) as advance:
        for source, tally, is_wanted, kept in zip(sources, tallies, wanted, files, strict=True):
            for k, row in enumerate(read_rows(source, leniency, tally, None if needs_minimum else is_wanted)):
                if row and is_wanted(k):
                    kept[k] = row
                if k % 10_000 == 9999:
                    advance(10_000, source.path.name)
    return files, tallies, Plan([tally.rows for tally in tallies], settings)


def read_rows(
    source: Source, leniency: Leniency, tally: Tally, is_wanted: Callable[[int], bool] | None = None
) -> Iterator[Row | None]:
    """Yield every row. A row that `is_wanted` rejects may be left unparsed and yielded as None."""
    layout = source.layout
    if isinstance(layout, ArrayLayout):
        for block in read_arrays(source.paths, layout, leniency, tally):
            yield from as_rows(block)
        return
    if isinstance(layout, TableLayout):
        yield from _table_rows(source, layout, leniency, tally)
        return

    for number, line, terminated in _lines(source, layout):
        if not line.strip(b" \r" + layout.delimiter):
            tally.blank += 1
            continue
        row = None
        if is_wanted is None or is_wanted(tally.rows) or leniency.skip_bad_rows:
            try:
                row = parse_line(line, terminated, layout, leniency.empty_label_is_zero)
            except BadLine as error:
                description = layout.describe(number, line, *error.args)
                if not leniency.skip_bad_rows:
                    raise bad_row(
                        source.path, description, is_typical=is_mostly_bad(source, layout, leniency)
                    ) from None
                tally.bad, tally.first_bad = tally.bad + 1, tally.first_bad or description
                continue
            tally.trimmed += line.count(layout.delimiter) + 1 < len(layout.roles)
            tally.minimum = min(tally.minimum, int(min(x or 0 for x in row.dense)))
        tally.rows += 1
        yield row


def is_mostly_bad(source: Source, layout: TextLayout, leniency: Leniency) -> bool:
    """Of its first lines. Skipping the bad ones is then no cure."""
    n_bad = n_lines = 0
    with suppress(InputError):
        for _, line, terminated in islice(_lines(source, layout), SAMPLE_LINES):
            if line.strip(b" \r" + layout.delimiter):
                n_lines += 1
                try:
                    parse_line(line, terminated, layout, leniency.empty_label_is_zero)
                except BadLine:
                    n_bad += 1
    return 2 * n_bad > n_lines


def as_rows(block: RawRows) -> Iterator[Row]:
    columns = block.labels, block.dense, block.ids.T, block.missing_ids
    for label, dense, ids, missing in zip(*(column.tolist() for column in columns), strict=True):
        values = [None if x == MISSING_DENSE or math.isnan(x) else x for x in dense]
        yield Row(label, values, [None if missing >> k & 1 else raw for k, raw in enumerate(ids)])


def _table_rows(source: Source, layout: TableLayout, leniency: Leniency, tally: Tally) -> Iterator[Row]:
    from fastexp.datasets.criteo.inputs.table import read_table  # Criteo's own text needs no Arrow.

    for block in read_table(source.path, layout, leniency, tally):
        columns = (column.to_pylist() for column in block.ids)
        for label, dense, *ids in zip(block.labels.tolist(), block.dense.tolist(), *columns, strict=True):
            yield Row(label, [None if math.isnan(x) else x for x in dense], [raw or None for raw in ids])


def _lines(source: Source, layout: TextLayout) -> Iterator[tuple[int, bytes, bool]]:
    number = layout.skip_lines
    for chunk in read_chunks(source.path, layout.skip_bytes):
        lines = chunk.text.tobytes().split(b"\n")[:-1]
        for k, line in enumerate(lines, 1):
            yield number + k, line, k < len(lines) or not chunk.unterminated
        number += len(lines)
        if chunk.failure:
            raise layout.unreadable(source.path, number + 1, chunk)


def parse_line(line: bytes, terminated: bool, layout: TextLayout, empty_label_is_zero: bool) -> Row:
    fields = [bare(field) for field in line.split(layout.delimiter)]
    values: list[int | None] = [None] * N_FIELDS
    short_ids = []
    for place, (field, role) in enumerate(zip(fields, layout.roles, strict=False)):
        if role == IGNORED:
            continue
        if not field:
            if role == LABEL and not empty_label_is_zero:
                raise BadLine(place, Problem.EMPTY_LABEL)
        elif role >= FIRST_ID:
            if not HEX_ID.fullmatch(field):
                raise BadLine(place, Problem.HEX)
            values[role] = int(field, 16)
            if len(field) < 8:
                short_ids.append(place)
        else:
            match = NUMBER.fullmatch(field)
            values[role] = value = int(match[1]) if match else None
            if role == LABEL and value not in (0, 1):
                raise BadLine(place, Problem.LABEL)
            if value is None or abs(value) > MAX_DENSE:
                raise BadLine(place, Problem.NUMBER)

    last = len(fields) - 1
    if len(fields) > len(layout.roles):
        raise BadLine(len(layout.roles), Problem.LONG)
    is_short = len(fields) < len(layout.roles)
    if is_short and (
        len(fields) < layout.min_fields or not fields[last] or not (terminated or layout.roles[last] >= FIRST_ID)
    ):
        raise BadLine(len(fields), Problem.SHORT)
    if (is_short or not terminated) and short_ids == [last]:
        raise BadLine(last, Problem.CUT)
    label = (values[LABEL] or 0) if LABEL in layout.roles else NO_LABEL
    return Row(label, values[FIRST_DENSE:FIRST_ID], values[FIRST_ID:])


def _key(raw: Any, encoding: Encoding) -> Any:
    if raw is not None:
        return raw % encoding.id_modulus if encoding.id_modulus else raw
    if encoding.separate_missing:
        return None
    return "" if encoding.columns else 0


def _as_array(ids: list[Any], encoding: Encoding) -> Any:
    if encoding.columns is None:
        return np.array(ids, np.uint32)
    import pyarrow as pa

    return pa.array(ids, pa.large_string())


def _permutation(n_rows: int, seed: int, like_torchrec: bool) -> list[int]:
    if like_torchrec:
        return list(np.random.RandomState(seed).permutation(n_rows))
    keys = np.random.PCG64(seed).random_raw(n_rows).tolist()
    return sorted(range(n_rows), key=keys.__getitem__)


def _encode(rows: list[tuple[Row, int]], encoding: Encoding, indices: list[dict[Any, int]], has_floats: bool) -> Rows:
    def index(column: int, raw: int | str | None) -> Any:
        if (key := _key(raw, encoding)) is None:
            return MISSING_INDEX
        return indices[column].get(key, UNKNOWN_INDEX) if encoding.remap else key

    dense = np.array([[x or 0 for x in row.dense] for row, _ in rows], np.float64).reshape(len(rows), encoding.n_dense)
    if encoding.dense_transform == "signed_log":
        dense = np.sign(dense) * np.log1p(np.abs(dense))
    elif encoding.dense_transform is not None:
        shifted = np.maximum(dense + np.array([shift for _, shift in rows])[:, None], 1)
        dense = np.log(shifted if has_floats else shifted.astype(np.float32))  # For integers, as torchrec does.
    if encoding.separate_missing and rows:
        dense[np.array([[x is None for x in row.dense] for row, _ in rows], bool)] = SEPARATE_MISSING_DENSE
    labels = np.array([row.label for row, _ in rows], np.int8)
    ids = np.array([[index(column, raw) for column, raw in enumerate(row.ids)] for row, _ in rows], np.uint32)
    return Rows(labels, dense.astype(np.float32), ids.reshape(len(rows), encoding.n_ids))
