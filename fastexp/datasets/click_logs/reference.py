"""Preparation in plain Python: lists of rows in memory, and a dict for each column."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fastexp.datasets.click_logs.blocks import read_blocks
from fastexp.datasets.click_logs.output import ColumnVocabulary, Output
from fastexp.datasets.click_logs.settings import (
    BAD_ID,
    FIRST_DENSE,
    FIRST_ID,
    FIRST_INDEX,
    IGNORED,
    LABEL,
    MAX_DENSE,
    MISSING_INDEX,
    N_FIELDS,
    NO_ID,
    NO_LABEL,
    PADDING,
    REPAIR,
    SEPARATE_MISSING_DENSE,
    UNKNOWN_INDEX,
    BagSizes,
    Encoding,
    Leniency,
    Plan,
    Rows,
    Settings,
    Tally,
)
from fastexp.datasets.click_logs.sources import Source, ask_for_columns, open_npy
from fastexp.datasets.splits import SPLITS
from fastexp.features.ids.strings import Strings
from fastexp.formats.text import read_chunks
from fastexp.support.errors import InputError
from fastexp.support.spelling import respell
from fastexp.support.terminal import progress
from fastexp.support.urls import for_library

# "1.0" is accepted, but not "1.000", which could mean a thousand.
NUMBER = re.compile(rb"([-+]?[0-9]{1,18})(?:[.,](?:0{1,2}|0{4,}))?")
HEX_ID = re.compile(rb"[0-9a-fA-F]{1,8}")
MEMORY_PER_CELL, MEMORY_PER_TABLE_CELL = 62, 110


class Row(NamedTuple):
    label: int
    dense: Sequence[float | None]
    ids: Sequence[Any]
    """Each is a number, a string or None. A multi-hot column has a list of those."""


class BadLine(Exception):
    """Raised with the index of the bad field and what is wrong with it."""


def prepare(output: Output, sources: Sequence[Source], settings: Settings, leniency: Leniency) -> dict[str, int]:
    files, tallies, plan = _read_files(output, sources, settings, leniency)
    shifts = list(map(settings.encoding.dense_shift, plan.day_minima(tallies)))
    splits = {
        split: [(files[file][k], shifts[file]) for file, rows in plan.pieces(split) for k in rows] for split in SPLITS
    }

    vocabulary: list[ColumnVocabulary] = []
    indices: list[dict[int | str, int]] = []
    if settings.encoding.remap:
        for column, threshold in enumerate(settings.thresholds):
            cells = [row.ids[column] for split in plan.fitted for row, _ in splits[split]]
            ids = [raw for cell in cells for raw in _bag(cell)] if output.bag_sizes else cells
            keys = (_key(raw, settings.encoding) for raw in ids)
            counts = Counter(key for key in keys if key is not None)  # Ordered by first appearance.
            kept = {key: count for key, count in counts.items() if count >= threshold}
            indices.append({key: FIRST_INDEX + place for place, key in enumerate(kept)})
            kept_ids = (
                pa.array(list(kept), pa.large_string())
                if settings.encoding.columns
                else np.array(list(kept), np.uint32)
            )
            vocabulary.append(ColumnVocabulary(kept_ids, np.array(list(kept.values()), np.uint32), len(counts)))

    if settings.shuffle_seed is not None:
        order = _permutation(len(splits["train"]), settings.shuffle_seed, settings.like_torchrec)
        splits["train"] = [splits["train"][k] for k in order]
    has_floats = any(source.has_floats for source in sources)
    for split, rows in splits.items():
        output.append(split, _encode(rows, settings.encoding, indices, has_floats, output.bag_sizes))
    return output.finish(sources, tallies, plan, vocabulary)


def check_fits_in_memory(sources: Sequence[Source], limit: int | None) -> None:
    n_rows = sum(map(_estimate_rows, sources))
    n_rows = min(n_rows, len(SPLITS) * (limit or n_rows))
    n_columns = len(sources[0].places)
    if sources[0].has_bags:
        for read in islice(read_blocks(sources[0], Leniency(True, True), _parse_hex), 1):
            n_columns += sum(read().tally.bag_sizes)
    per_row = MEMORY_PER_CELL * n_columns if sources[0].is_criteos else MEMORY_PER_TABLE_CELL * (n_columns + 3)
    if (needed := n_rows * per_row) > (available := psutil.virtual_memory().available):
        raise InputError(
            f"The reference would hold about {n_rows:,} rows in {needed / 2**30:,.1f} GiB, but only "
            f"{available / 2**30:,.1f} are free. Compare on fewer rows with dataset.limit."
        )


def _estimate_rows(source: Source) -> int:
    """Extrapolate from the number of lines in the first chunk and the bytes that they take on disk."""
    if len(source.paths) > 1:
        return len(open_npy(source.path))
    if source.table.format == "parquet":
        with for_library(source.path) as file:
            return int(pq.read_metadata(file).num_rows)
    sizes: list[int] = []
    sample = next(read_chunks(source.path, observe=lambda block: sizes.append(len(block))))
    return source.n_bytes * sample.n_lines // max(sum(sizes), 1)


def _read_files(
    output: Output, sources: Sequence[Source], settings: Settings, leniency: Leniency
) -> tuple[list[dict[int, Row]], list[Tally], Plan]:
    """Read each file into a dict by row number. With a limit, count the rows first and keep only those needed."""
    wanted: list[Callable[[int], bool]] = [lambda _: True] * len(sources)
    if settings.limit:
        counts = [sum(1 for _ in read_rows(source, leniency, Tally(), lambda _: False)) for source in sources]
        plan = Plan(counts, settings)
        pieces = [piece for split in SPLITS for piece in plan.pieces(split)]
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
    return files, tallies, output.plan(tallies)


def read_rows(
    source: Source, leniency: Leniency, tally: Tally, is_wanted: Callable[[int], bool] | None = None
) -> Iterator[Row | None]:
    """Yield every row. A row that `is_wanted` rejects may be left unparsed and yielded as None."""
    if not source.is_read_by_line:
        yield from _rows_of_blocks(source, leniency, tally)
        return
    for chunk in read_chunks(source.path, source.table.skip_lines):
        for k, line in enumerate(chunk.text.tobytes().split(b"\n")[:-1]):
            if is_wanted is None or is_wanted(tally.rows) or leniency.skip_bad_rows:
                is_whole = k + 1 < chunk.n_lines or not chunk.unterminated
                row = read_line(source, chunk.first_line + k, line, is_whole, leniency, tally)
                if row:
                    tally.rows += 1
                    tally.trimmed += line.count(source.table.separator.encode()) + 1 < len(source.table.names)
                    tally.minimum = min(tally.minimum, int(min(x or 0 for x in row.dense)))
                    yield row
            elif not is_no_row(source, line, leniency, tally):
                tally.rows += 1
                yield None


def _rows_of_blocks(source: Source, leniency: Leniency, tally: Tally) -> Iterator[Row]:
    plain = cache(respell)
    for read in read_blocks(source, leniency, _parse_hex):
        labels, dense, columns, own = read()
        tally.add(own)
        ids: list[list[Any]] = []
        for name, column in zip(source.columns.categorical, columns, strict=True):
            if source.is_criteos:
                ids.append([None if raw == NO_ID else raw for raw in column.tolist()])
                continue
            try:
                if name in (source.columns.multi_hot or ()):
                    ids.append([list(map(plain, bag)) for bag in column.to_pylist()])
                else:
                    ids.append([plain(raw) or None for raw in column.to_pylist()])
            except InputError as error:
                raise InputError(f"{source.path}: the column {name} {error}") from None
        values = dense.T.astype(np.float32 if source.has_floats else np.float64)
        for label, row, *own_ids in zip(labels.tolist(), values.tolist(), *ids, strict=True):
            if not source.has_floats:
                tally.minimum = min(tally.minimum, *(0 if math.isnan(x) else int(x) for x in row))
            yield Row(label, [None if math.isnan(x) else x for x in row], own_ids)


def _parse_hex(strings: Strings) -> NDArray[np.int64]:
    fields = map(str.encode, strings.to_pylist())
    return np.array([int(x, 16) if HEX_ID.fullmatch(x) else BAD_ID if x else NO_ID for x in fields], np.int64)


def read_line(source: Source, number: int, line: bytes, is_whole: bool, leniency: Leniency, tally: Tally) -> Row | None:
    """Return the row in a line of Criteo's text. A bad one is counted, or raises. A whole one has its LF."""
    if is_no_row(source, line, leniency, tally):
        return None
    try:
        return parse_line(line, is_whole, source, leniency.empty_label_is_zero)
    except BadLine as error:
        place, fault = error.args
    name = f" ({source.table.shown(place)})" if place < len(source.table.names) else ""
    description = f"line {number}, column {place + 1}{name}: {fault}"
    if not leniency.skip_bad_rows:
        raise InputError(f"{source.path}, {description}. {_advice(source, leniency)}")
    tally.bad, tally.first_bad = tally.bad + 1, tally.first_bad or description
    return None


def _advice(source: Source, leniency: Leniency) -> str:
    """Advise skipping bad rows only if most of the first ones are good."""
    rows, n_bad = source.table.first_rows(), 0
    for row in rows:
        try:
            parse_line(source.table.separator.join(row).encode(), True, source, leniency.empty_label_is_zero)
        except BadLine:
            n_bad += 1
    if 2 * n_bad <= len(rows):
        return REPAIR
    return f"Most of its rows are bad, so it may not be in Criteo's layout. {ask_for_columns(source.table)}"


def is_no_row(source: Source, line: bytes, leniency: Leniency, tally: Tally) -> bool:
    """Return whether a line is blank, which is counted, or repeats the header."""
    table = source.table
    if line.strip(b" \r" + table.separator.encode()):
        may_be_header = line[:1] not in b"01" and table.header[-1:] == table.names[-1:]
        return may_be_header and table.is_header(line.decode(errors="replace").split(table.separator))
    # Where it needs no label, a row may have no value at all.
    needs_label = source.is_labelled and not leniency.empty_label_is_zero
    if line.count(table.separator.encode()) + 1 == len(table.names) and not needs_label:
        return False
    tally.blank += 1
    return True


def parse_line(line: bytes, is_whole: bool, source: Source, empty_label_is_zero: bool) -> Row:
    """Parse a line of Criteo's text. The compiled parser accepts the same lines:

    - Spaces and CRs around a field are stripped, and then one pair of double quotes.
    - A number is an integer that may end in ".0". An id is 1 to 8 hex digits. Either may be empty.
    - A line may lack its last ids only if the file's trailing tabs were trimmed.
    - If such a line, or a last line without a newline, ends in an id of fewer than 8 digits, it is rejected as cut off,
      unless other ids in the line are short too.
    """
    fields, roles = [_bare(field) for field in line.split(source.table.separator.encode())], source.roles
    last, is_short = len(fields) - 1, len(fields) < len(roles)
    if len(fields) > len(roles) or (
        is_short and (len(fields) < source.min_fields or not fields[last] or not (is_whole or roles[last] >= FIRST_ID))
    ):
        raise BadLine(min(len(fields), len(roles)), f"the line has {len(fields)} fields instead of {len(roles)}")

    values: list[int | None] = [None] * N_FIELDS
    short_ids = []
    for place, (field, role) in enumerate(zip(fields, roles, strict=False)):
        if role == IGNORED:
            continue
        if not field:
            if role == LABEL and not empty_label_is_zero:
                raise BadLine(place, "the label is empty")
        elif role >= FIRST_ID:
            if not HEX_ID.fullmatch(field):
                raise BadLine(place, f"{_shown(field)} is not an id of 1 to 8 hex digits")
            values[role] = int(field, 16)
            if len(field) < 8:
                short_ids.append(place)
        else:
            match = NUMBER.fullmatch(field)
            values[role] = value = int(match[1]) if match else None
            if role == LABEL and value not in (0, 1):
                raise BadLine(place, f"the label must be 0 or 1, not {_shown(field)}")
            if value is None or abs(value) > MAX_DENSE:
                raise BadLine(place, f"{_shown(field)} is not plainly a 32-bit integer")
    if (is_short or not is_whole) and short_ids == [last]:
        raise BadLine(last, f"the line seems to be cut off inside the id {_shown(fields[last])}")
    label = (values[LABEL] or 0) if source.is_labelled else NO_LABEL
    return Row(label, values[FIRST_DENSE:FIRST_ID], values[FIRST_ID:])


def _bare(field: bytes) -> bytes:
    field = field.strip(b" \r")
    return field[1:-1] if len(field) >= 2 and field[0] == field[-1] == ord('"') else field


def _shown(field: bytes) -> str:
    return repr(field.decode(errors="replace")[:40])


def _bag(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _key(raw: Any, encoding: Encoding) -> Any:
    if raw is not None:
        return raw % encoding.id_modulus if encoding.id_modulus else raw
    if encoding.separate_missing:
        return None
    return "" if encoding.columns else 0


def _permutation(n_rows: int, seed: int, like_torchrec: bool) -> list[int]:
    if like_torchrec:
        return list(np.random.RandomState(seed).permutation(n_rows))
    keys = np.random.PCG64(seed).random_raw(n_rows).tolist()
    return sorted(range(n_rows), key=keys.__getitem__)


def _encode(
    rows: list[tuple[Row, int]],
    encoding: Encoding,
    indices: list[dict[Any, int]],
    has_floats: bool,
    bag_sizes: BagSizes,
) -> Rows:
    def index(column: int, raw: int | str | None) -> Any:
        if (key := _key(raw, encoding)) is None:
            return MISSING_INDEX
        return indices[column].get(key, UNKNOWN_INDEX) if encoding.remap else key

    def indices_of(row: Row) -> list[int]:
        if not bag_sizes:
            return [index(column, raw) for column, raw in enumerate(row.ids)]
        slots = []
        for column, (bag, size) in enumerate(zip(map(_bag, row.ids), bag_sizes, strict=True)):
            slots += [index(column, raw) for raw in bag] + [PADDING] * (size - len(bag))
        return slots

    dense = np.array([[x or 0 for x in row.dense] for row, _ in rows], np.float64).reshape(len(rows), encoding.n_dense)
    if encoding.dense_transform == "signed_log":
        dense = np.sign(dense) * np.log1p(np.abs(dense))
    elif encoding.dense_transform is not None:
        shifted = np.maximum(dense + np.array([shift for _, shift in rows])[:, None], 1)
        dense = np.log(shifted if has_floats else shifted.astype(np.float32))  # For integers, as torchrec does.
    if encoding.separate_missing and rows:
        dense[np.array([[x is None for x in row.dense] for row, _ in rows], bool)] = SEPARATE_MISSING_DENSE
    labels = np.array([row.label for row, _ in rows], np.int8)
    ids = np.array([indices_of(row) for row, _ in rows], np.uint32)
    return Rows(labels, dense.astype(np.float32), ids.reshape(len(rows), sum(bag_sizes) or encoding.n_ids))
