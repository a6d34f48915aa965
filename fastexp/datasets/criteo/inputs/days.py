"""Finding the days of a click log in a folder: as files, or as folders of parts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from fastexp.datasets.criteo.inputs.columns import OtherLayout
from fastexp.datasets.criteo.inputs.header import likely_header
from fastexp.datasets.criteo.inputs.proposal import sample_of
from fastexp.datasets.criteo.inputs.sources import (
    ENDINGS,
    Source,
    describe_sources,
    not_a_log,
    open_source,
    sniff,
    unlabelled,
)
from fastexp.datasets.criteo.inputs.text import TextLayout
from fastexp.datasets.criteo.rows import N_FIELDS
from fastexp.datasets.criteo.settings import Columns
from fastexp.datasets.files import describe_unused, entries
from fastexp.datasets.splits import SPLIT_NAMES, SPLITS
from fastexp.storage.digests import Digests
from fastexp.support.errors import InputError, listing

PART = re.compile(r"part[-._]?\d.*", re.IGNORECASE)
SPARK_FILES = ("_SUCCESS", "_metadata", "_common_metadata")  # The last two look like Parquet, but hold no rows.
MAX_DEPTH = 2
YEAR_LAST = re.compile(r"(?<!\d)\d\d?[-._]\d\d?[-._]\d{4}(?!\d)")


@dataclass(frozen=True)
class Day:
    stem: str
    path: Path  # the file, or the folder of parts
    parts: tuple[Source, ...]

    @classmethod
    def of(cls, source: Source) -> "Day":
        return cls(source.stem, source.path, (source,))

    @property
    def files(self) -> list[Path]:
        return [path for part in self.parts for path in part.paths]

    @property
    def named_split(self) -> int:
        return _named_split(self.stem)


def find_days(
    path: Path, columns: Columns | None, *, allow_unlabelled: bool, skips_bad_rows: bool, parts_are_days: bool
) -> tuple[list[Day], list[str]]:
    """Return the days in numeric order, and notes on ignored files. `allow_unlabelled` is for a single file only."""
    found = _days_in(path, columns, parts_are_days) if path.is_dir() else [Day.of(open_source(path, columns))]
    for day in found:
        _check_headerless(day.parts[0], skips_bad_rows)
    if not path.is_dir():
        if not found[0].parts[0].labelled and not allow_unlabelled:
            raise unlabelled(path, columns)
        return found, describe_sources(found[0].parts)

    days = [day for day in found if day.parts[0].labelled]
    files = [file for day in found for file in day.files]
    markers = [folder / name for folder in {file.parent for file in files} for name in SPARK_FILES]
    notes = describe_unused(path, markers + files)
    if names := [day.path.name for day in found if not day.parts[0].labelled]:
        notes.insert(0, f"Left out, as unlabelled: {listing(names)}.")
    if not days:
        raise _no_days(path, columns, found, notes)
    sources = [part for day in days for part in day.parts]
    _check_alike(days, sources, columns)
    return days, notes + describe_sources(sources) + _lookalikes(days) + _strays(days) + _dates(days)


def split_by_names(days: Sequence[Day]) -> list[int] | None:
    """Return the number of days in each split, if several are named for validation or test. Otherwise None."""
    counts = [sum(day.named_split == split for day in days) for split in range(3)]
    return counts if counts[0] and sum(counts[1:]) > 1 else None


def first_table(path: Path) -> Path | None:
    """The table to propose keys from: the largest among the first few at or below `path`."""
    if not path.is_dir():
        return path
    files = (file for pattern in ("*", "*/*", "data/*/*") for file in sorted(path.glob(pattern)) if file.is_file())
    tables = (file for file in files if ENDINGS.sub("", file.name) != file.name and sample_of(file))
    return max(islice(tables, 10), key=lambda file: file.stat().st_size, default=None)


def _days_in(folder: Path, columns: Columns | None, parts_are_days: bool, depth: int = 0) -> list[Day]:
    """The logs right in the folder. Failing those, its folders of days, or what a lone folder or `data` holds."""
    if sources := _sources_in(folder, columns):
        if not parts_are_days and all(PART.fullmatch(source.path.name) for source in sources):
            return [Day(folder.resolve().name, folder, sources)]
        return list(map(Day.of, sources))
    folders = [path for path in entries(folder) if path.is_dir()]
    named = [path for path in folders if re.search(r"[\d=]", path.name) or path.name.lower() in SPLIT_NAMES]
    days = [Day(path.name, path, parts) for path in named if (parts := _parts_in(path, columns))]
    if len(days) > 1:
        return sorted(days, key=lambda day: _order(day.stem))
    below = [day.path for day in days] or [path for path in folders if len(folders) == 1 or path.name == "data"]
    return _days_in(below[0], columns, parts_are_days, depth + 1) if below and depth < MAX_DEPTH else []


def _parts_in(folder: Path, columns: Columns | None) -> tuple[Source, ...]:
    """A day's files, and then those of its own partitions, such as hour=0."""
    parts = list(_sources_in(folder, columns))
    partitions = [path for path in entries(folder) if path.is_dir() and "=" in path.name]
    for partition in sorted(partitions, key=lambda path: _order(path.name)):
        parts += _parts_in(partition, columns)
    return tuple(parts)


def _sources_in(folder: Path, columns: Columns | None) -> tuple[Source, ...]:
    found = {file: sniff(file, columns) for file in entries(folder) if file.is_file() and file.name not in SPARK_FILES}
    # Rows would be lost with a part that failed to download, or with one table in a series that lacks its header.
    series = {_pattern(file.name) for file, source in found.items() if source and columns}
    for file, source in found.items():
        if source is None and (PART.fullmatch(file.name) or _pattern(file.name) in series):
            raise not_a_log(file, columns)
    return tuple(sorted(dict.fromkeys(filter(None, found.values())), key=lambda source: _order(source.stem)))


def _check_headerless(source: Source, skips_bad_rows: bool) -> None:
    """Avazu's rows pass for Criteo's. An unknown header above rows of Criteo's width may be skipped as a bad row."""
    if not isinstance(source.layout, TextLayout) or source.layout.skip_lines:
        return
    if (
        (header := likely_header(source.path))
        and not header.title_lines
        and not (skips_bad_rows and len(header.names) == N_FIELDS)
    ):
        raise OtherLayout(source.path, f"{source.path} has a header that is not Criteo's.")


def _no_days(folder: Path, columns: Columns | None, found: Sequence[Day], notes: Sequence[str]) -> InputError:
    message = " ".join([f"{folder} holds no labelled click log.", *notes])
    if found and columns:
        return unlabelled(found[0].files[0], columns)
    if (table := first_table(folder)) is None:
        return InputError(message)
    if columns:
        return not_a_log(table, columns)
    return OtherLayout(table, f"{folder} holds no labelled click log in Criteo's layout, but there is {table}.")


def _check_alike(days: Sequence[Day], sources: Sequence[Source], columns: Columns | None) -> None:
    groups: list[Sequence[Day | Source]] = [days, *(day.parts for day in days)]
    for items in groups:
        for a, b in pairwise(items):
            if a.stem.lower() == b.stem.lower() and a.path.parent == b.path.parent:
                raise InputError(
                    f"{a.path} and {b.path} seem to be the same day. Keep one, or set dataset.path to one."
                )
    for source in sources:
        if not source.labelled:
            raise unlabelled(source.path, columns)
    for one, other in pairwise(source for source in sources if not source.is_empty):
        if one.transformed != other.transformed:
            raise InputError(f"Of {one.path} and {other.path}, only one has its dense values already transformed.")


def _lookalikes(days: Sequence[Day]) -> list[str]:
    first_with: dict[tuple[str, ...], Day] = {}
    pairs = [(first_with.setdefault(tuple(map(Digests.sketch, day.files[:3])), day), day) for day in days]
    return [f"{b.path.name} seems to be a copy of {a.path.name}; both are used." for a, b in pairs if a is not b]


def _strays(days: Sequence[Day]) -> list[str]:
    """A file such as sample.txt sorts after day_23, and would become the test split."""
    patterns = [_pattern(day.stem) for day in days]
    usual, count = Counter(patterns).most_common(1)[0]
    names = [day.path.name for day, own in zip(days, patterns, strict=True) if own != usual and not day.named_split]
    if count < 2 or not names:
        return []
    return [f"Used as days, though named unlike the others: {listing(names)}. Move away any that is not one."]


def _dates(days: Sequence[Day]) -> list[str]:
    dated = [day.path.name for day in days if YEAR_LAST.search(day.stem)]
    if len(dated) < 2:
        return []
    return [f"Days are taken in the order {listing(dated)}. If that is not by date, name them like 2024-01-31."]


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "#", name.lower())


def _named_split(stem: str) -> int:
    """The split that a name suggests: 1 for validation, 2 for test, and otherwise 0."""
    named = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", stem.lower()) if word in SPLIT_NAMES}
    return 0 if "train" in named else max(map(SPLITS.index, named), default=0)


def _order(stem: str) -> tuple[int, list[str | int]]:
    """Sort key: day_10 follows day_9, and validation and test files follow training files."""
    parts = re.split(r"(\d+)", stem.lower())
    return _named_split(stem), [int(part) if k % 2 else part for k, part in enumerate(parts)]
