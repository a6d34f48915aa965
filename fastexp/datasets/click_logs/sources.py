"""One file of a click log: where its label, dense values and ids are. Criteo's layout is a preset of those columns."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.click_logs.settings import (
    FIRST_ID,
    IGNORED,
    LABEL,
    N_DENSE,
    N_FIELDS,
    N_IDS,
    NO_LABEL,
    STANDARD_NAMES,
    Columns,
)
from fastexp.datasets.splits import SplitColumns
from fastexp.formats.tables import LAYOUT_LINES, NUMBER, SAMPLE_ROWS, Table, counting, has_decimal_commas, open_table
from fastexp.formats.text import COMPRESSED
from fastexp.support.errors import InputError, listing, suggest
from fastexp.support.urls import is_url

CRITEO = Columns(STANDARD_NAMES[LABEL], STANDARD_NAMES[1:FIRST_ID], STANDARD_NAMES[FIRST_ID:])
LABEL_NAMES = ("label", "labels", "clicked", "click", "target", "y")
DENSE_NAME = re.compile(r"(?:i|int|dense|integer_feature)[ _]?(\d{1,2})", re.IGNORECASE)
ID_NAME = re.compile(r"(?:c|cat|sparse|categorical_feature)[ _]?(\d{1,2})", re.IGNORECASE)
TRIPLET_MEMBER = re.compile(r"(.+)_(?:(?:labels|dense|sparse|sparse_contig_freq)\.npy|sparse_multi_hot\.npz)")
ENDINGS = re.compile(rf"(\.(txt|tsv|csv|jsonl|parquet|pq))?{COMPRESSED}$", re.IGNORECASE)
PLAIN_NAME = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*|[1-9][0-9]*", re.ASCII | re.IGNORECASE)
TRIMMED_SHARE = 0.05


class NotALog(InputError):
    """The file has neither Criteo's layout nor the columns that were named, so a folder may hold it beside its days."""


@dataclass(frozen=True)
class Source:
    """A table, or the labels, dense and sparse files of one of torchrec's triplets."""

    stem: str
    paths: tuple[Path, ...]
    table: Table
    columns: Columns
    places: tuple[int | None, ...]
    """Where the table has each of `columns.names`. Only the label may be absent."""
    decimal_comma: bool = False
    is_trimmed: bool = False
    """Whether Criteo's text has lost the tabs at the ends of its lines."""
    is_from_r: bool = False
    """Whether Criteo's text has numbers such as NA and 1e+05, which only Arrow reads."""
    is_transformed: bool = False
    """Whether Criteo's dense values are logarithms already."""
    is_criteos: bool = False
    """Whether its columns are Criteo's layout, and not a table's that happen to have those names."""
    split: str | None = None
    """The split that the data declares. With `split_columns`, only the rows of that split belong to this source."""
    split_columns: SplitColumns | None = None

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def is_read_by_line(self) -> bool:
        """Whether it is Criteo's own text, for which each implementation has a parser. Arrow reads all others."""
        return self.is_criteos and self.table.format == "text" and not (self.split_columns or self.is_from_r)

    @property
    def has_bags(self) -> bool:
        """Whether a column may hold several ids."""
        return bool(self.columns.multi_hot) or (len(self.paths) > 1 and self.paths[-1].suffix == ".npz")

    @property
    def is_labelled(self) -> bool:
        return self.places[LABEL] is not None

    @property
    def has_floats(self) -> bool:
        """Whether the dense values are read as float32, and not as int32."""
        return self.is_transformed or not self.is_criteos

    @cached_property
    def roles(self) -> list[int]:
        """For each column of the table, its position in `columns.names`, or IGNORED."""
        roles = {place: role for role, place in enumerate(self.places)}
        return [roles.get(place, IGNORED) for place in range(len(self.table.names))]

    @cached_property
    def min_fields(self) -> int:
        """The fewest fields that a line of Criteo's text can have."""
        if self.is_trimmed:
            return max(place + 1 for place in self.places[:FIRST_ID] if place is not None)
        return len(self.table.names)

    @property
    def n_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


def open_source(path: Path, columns: Columns | None) -> Source:
    """Find those columns in a file, or with None Criteo's."""
    if not path.is_file():
        raise InputError(f"{path} must be a file.")
    if columns is None and (member := TRIPLET_MEMBER.fullmatch(path.name)):
        return _triplet(path, member[1])
    try:
        table = open_table(path, counting(columns.names) if columns else _count_criteos_names)
    except InputError as error:
        raise NotALog(str(error)) from error
    if not table.names:
        raise NotALog(f"{path} is not a click log: it is empty.")
    rows = table.first_rows(SAMPLE_ROWS if columns else LAYOUT_LINES) if table.format == "text" else []
    if not any(table.names):
        table = _with_criteos_names(table, rows)
    stem = ENDINGS.sub("", path.name) or path.name
    if columns is None:
        is_from_r = any(cell == "NA" or "e+" in cell for row in rows for cell in row)
        places, is_trimmed = _criteos_places(table), _is_trimmed(table, rows)
        source = Source(
            stem, (path,), table, CRITEO, places, is_trimmed=is_trimmed, is_from_r=is_from_r, is_criteos=True
        )
        if table.format == "text" or (
            table.types and all("int" in table.types[k or 0] for k in source.places[1:FIRST_ID])
        ):
            return source
        from fastexp.datasets.click_logs.blocks import seem_transformed  # Criteo's own text needs no Arrow.

        return replace(source, is_transformed=seem_transformed([replace(source, is_transformed=True)]))

    places = _named_places(table, columns)
    dense = [place or 0 for place in places[1 : 1 + len(columns.dense)]]
    cells = [row[place] for row in rows if len(row) == len(table.names) for place in dense]
    advice = "If those are decimals, set dataset.decimal={}. Otherwise save the numbers without grouping."
    has_commas = columns.decimal == "comma" if columns.decimal else has_decimal_commas(table, cells, advice)
    return Source(stem, (path,), table, columns, places, has_commas)


def ask_for_columns(table: Table) -> str:
    """Return the advice to name a table's columns, with their names as Hydra reads them."""
    advice = "To read it by name, set dataset.label, and dataset.dense or dataset.categorical."
    columns = table.sample(range(len(table.names)))
    names = list(table.names)
    if not any(names):
        names, columns = [cells[0] for cells in columns if cells], [cells[1:] for cells in columns]
    quoted = [name if PLAIN_NAME.fullmatch(name) else '"{}"'.format(name.replace('"', r"\"")) for name in names]
    values = ({cell.lower().removesuffix(".0") for cell in cells} for cells in columns)
    binary = [name for name, own in zip(quoted, values, strict=False) if own and own <= {"0", "1", "false", "true"}]
    labels = f"These hold only 0 and 1: {listing(binary)}." if binary else "No column holds only 0 and 1."
    more = f" and {len(quoted) - 200:,} more" if len(quoted) > 200 else ""
    listed = shlex.quote(f"[{','.join(quoted[:200])}]")
    return f"{advice} A label's values are 0 and 1. {labels} Its columns are\n  {listed}{more}"


def unlabelled(source: Source) -> InputError:
    start = f"{source.path} is unlabelled, so it can be scored with fastexp.predict but not trained on."
    if not source.is_criteos:
        return InputError(f"{start} {_lacking(source.table, [source.columns.label])}")
    return InputError(
        f"{start} In a header, the label's name is one of {', '.join(LABEL_NAMES)}. "
        "For another, set dataset.label, dataset.dense and dataset.categorical."
    )


def open_npy(path: Path) -> NDArray[Any]:
    """Return the array unread. Of one at a URL, only slices of rows can be taken."""
    try:
        array: NDArray[Any] = cast(Any, _NpyRows(path)) if is_url(path) else np.load(path, mmap_mode="r")
    except InputError:
        raise
    except (ValueError, EOFError) as error:
        raise InputError(f"{path}: the npy file is cut short or damaged ({error}).") from error
    return array


class _NpyRows:
    def __init__(self, path: Any) -> None:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            self.shape, is_by_column, self.dtype = np.lib.format.read_array_header_1_0(file)
            self._path, self._start, self.ndim = path, file.tell(), len(self.shape)
        self._row = np.dtype((self.dtype, self.shape[1:]))
        if is_by_column or self.dtype.hasobject or path.stat().st_size < self._start + len(self) * self._row.itemsize:
            raise ValueError("at a URL, it must hold all its numbers, in C order")

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop = (self._start + row * self._row.itemsize for row in rows.indices(len(self))[:2])
        return np.frombuffer(self._path.read_range(start, stop) if stop > start else b"", self._row)


def _named_places(table: Table, columns: Columns) -> tuple[int | None, ...]:
    places = tuple(map(table.find, columns.names))
    absent = [name for name, place in zip(columns.names[1:], places[1:], strict=True) if place is None]
    if absent:  # With the label and a feature, it is a log whose rows would be lost.
        is_a_log = places[LABEL] is not None and len(absent) < len(places) - 1
        raise (InputError if is_a_log else NotALog)(_lacking(table, absent))
    if len(set(places)) < len(places):
        raise InputError(f"{table.path}: two of the names in {listing(columns.names)} mean the same column.")
    return places


def _lacking(table: Table, absent: Sequence[str]) -> str:
    names = table.names if any(table.names) else table.first_rows()[0] if table.first_rows() else ()
    hint = suggest(absent[0], names)
    return f"{table.path} has no column {listing(absent)}.{hint} Its columns are {listing(names, 200)}."


def _count_criteos_names(cells: list[str]) -> int:
    n_names = sum(bool(DENSE_NAME.fullmatch(cell) or ID_NAME.fullmatch(cell)) for cell in cells)
    return n_names if n_names >= N_DENSE and not any(map(str.isdecimal, cells)) else 0  # c1 is also a hex id.


def _criteos_places(table: Table) -> tuple[int | None, ...]:
    """Find the preset's columns in any order and case, numbered from 0 or 1."""
    labels = [place for place, name in enumerate(table.names) if name.lower() in LABEL_NAMES]
    places: list[int | None] = [labels[0] if labels else None]
    for pattern, count in [(DENSE_NAME, N_DENSE), (ID_NAME, N_IDS)]:
        found = sorted((int(match[1]), k) for k, match in enumerate(map(pattern.fullmatch, table.names)) if match)
        if [number for number, _ in found] not in (list(range(count)), list(range(1, count + 1))) or len(labels) > 1:
            problem = f"{table.path} is not a click log in Criteo's layout: a label, 13 integers and 26 hex ids."
            kind = InputError if _count_criteos_names(list(table.names)) else NotALog
            raise kind(f"{problem} {ask_for_columns(table)}" if len(table.names) > 1 else problem)
        places += [place for _, place in found]
    return tuple(places)


def _with_criteos_names(table: Table, rows: list[list[str]]) -> Table:
    """Name the columns of text without a header `label`, `I1` to `I13` and `C1` to `C26`, if it looks like Criteo's."""
    rows, index = [row[table.has_index :] for row in rows], ("",) * table.has_index
    width = len(table.names) - len(index)
    has_words = rows and sum(not re.fullmatch(f"|NA|{NUMBER.pattern}|[0-9a-fA-F]+", cell) for cell in rows[0]) > 2
    widths = set(map(len, rows))
    fits = width in (N_FIELDS - 1, N_FIELDS) or (table.separator == "\t" and widths and FIRST_ID <= width < N_FIELDS)
    if has_words or not (fits or (width > N_FIELDS and not any(any(row[N_FIELDS:]) for row in rows))):
        return table
    # Tabs may be trimmed, so the number of fields cannot tell. Without a label, the ids start a field earlier.
    starts_early = any(len(row) > N_DENSE and len(row[N_DENSE]) == 8 for row in rows)
    starts_with_label = table.separator == "\t" and all(row[LABEL] in ("0", "1", "0.0", "1.0") for row in rows)
    if width >= N_FIELDS or N_FIELDS in widths or (starts_with_label and not starts_early):
        return replace(table, names=(*index, *STANDARD_NAMES, *[""] * (width - N_FIELDS)))
    return replace(table, names=(*index, *STANDARD_NAMES[1:]))


def _is_trimmed(table: Table, rows: list[list[str]]) -> bool:
    """Return whether none of the first lines ends in a tab, and more are short than damage would explain."""
    n_short = sum(len(row) < len(table.names) for row in rows)
    are_many = n_short >= max(TRIMMED_SHARE * len(rows), 2) or 2 * n_short >= len(rows) > 0
    return table.separator == "\t" and are_many and all(row[-1] for row in rows)


def _triplet(member: Path, stem: str) -> Source:
    labels, dense, sparse, remapped = (
        member.with_name(f"{stem}_{part}.npy") for part in ("labels", "dense", "sparse", "sparse_contig_freq")
    )
    if member == remapped and sparse.exists():
        raise NotALog(f"{member} lies beside {sparse.name}, which is read in its place.")
    multi_hot = member.with_name(f"{stem}_sparse_multi_hot.npz")
    found = [path for path in (sparse, remapped, multi_hot) if path.exists()]
    if multi_hot in found[1:]:
        raise InputError(f"{multi_hot} lies beside {found[0].name}. Keep only the ids to train on in this folder.")
    paths = (labels, dense, next(iter(found), sparse))
    if absent := [path.name for path in paths if not path.exists()]:
        raise InputError(f"{member} is one of three files, but there is no {absent[0]} beside it.")
    arrays = [open_npy(path) for path in paths if path != multi_hot]
    n_rows = len(arrays[0]) if arrays[0].ndim else -1
    for path, array, width, kinds in zip(paths, arrays, (1, N_DENSE, N_IDS), ("iuf", "f", "iu"), strict=False):
        shape = (*array.shape, 1) if array.ndim == 1 else array.shape
        if shape != (n_rows, width) or array.dtype.kind not in kinds:
            expected = f"{'floats' if kinds == 'f' else 'integers'} of shape {n_rows, width}"
            raise InputError(f"{path} holds {array.dtype} {array.shape}, but it must hold {expected}.")
    label = None if (arrays[0][:1000] == NO_LABEL).all() else LABEL
    table = Table(labels.with_name(f"{stem}_*.npy"), "parquet", STANDARD_NAMES)  # Like Parquet, it has rows, not lines.
    return Source(stem, paths, table, CRITEO, (label, *range(1, N_FIELDS)), is_transformed=True, is_criteos=True)
