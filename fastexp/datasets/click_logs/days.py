"""Finding the days of a click log, as files or as folders of parts, with their order and their declared splits."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from fastexp.datasets.click_logs.settings import Columns
from fastexp.datasets.click_logs.sources import ENDINGS, NotALog, Source, open_source, unlabelled
from fastexp.datasets.files import DOCUMENT, describe_unused, entries
from fastexp.datasets.splits import SPLITS, SplitKeys, find_split_columns, split_mentioned, split_named
from fastexp.support.errors import InputError, listing

PART = re.compile(r"part[-._]?\d.*", re.IGNORECASE)
SPARK_FILES = ("_SUCCESS", "_metadata", "_common_metadata")  # The last two look like Parquet, but hold no rows.
MAX_DEPTH = 2
MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
MONTH = "|".join(f"{name}|{name[:3]}" for name in MONTHS)
DATE_PARTS = re.compile(rf"\d+|(?<![a-z])(?:{MONTH})(?![a-z])")
DATE_FORMS = (
    *(form.replace("Y", year) for year in "Yy" for form in ("%Y %m %d", "%d %m %Y", "%m %d %Y")),
    *(form.replace("Y", year) for year in "Yy" for form in ("%Y%m%d", "%d%m%Y", "%m%d%Y")),
    *(form.replace("Y", year) for year in "Yy" for form in ("%Y M%m %d", "%d M%m %Y", "M%m %d %Y")),
    *("%Y M%m", "M%m %Y", "%m %Y", "%d %m", "%m %d", "M%m %d", "%d M%m", "M%m"),
)
"""For the numbers in a name, in which a month's name has become M and its number."""


@dataclass(frozen=True)
class Day:
    stem: str
    path: Path  # the file, or the folder of parts
    parts: tuple[Source, ...]

    @property
    def files(self) -> list[Path]:
        return [path for part in self.parts for path in part.paths]

    @property
    def split(self) -> str | None:
        """The split that the data declares for it."""
        return self.parts[0].split


def find_days(
    path: Path, columns: Columns | None, keys: SplitKeys, *, allow_unlabelled: bool, parts_are_days: bool
) -> tuple[list[Day], list[str]]:
    """Return the days in order, and notes on what is left out. `allow_unlabelled` is for a single file only."""
    notes: list[str] = []
    if path.is_dir():
        days, notes = _labelled_days(path, columns, parts_are_days)
    else:
        source = open_source(path, columns)
        if not source.is_labelled and not allow_unlabelled:
            raise unlabelled(source)
        days = [Day(source.stem, path, (source,))]
    days = _with_declared_splits(days, path, keys)
    for source in {source.path: source for day in days for source in day.parts}.values():
        declaring = source.split_columns.places if source.split_columns else ()
        notes += source.table.notes({*(source.places), *declaring, *keys.ignored(source.table)})
        if source.decimal_comma and not source.columns.decimal:
            notes.append("Commas in numbers are read as decimal marks. dataset.decimal=point overrides that.")
    return days, list(dict.fromkeys(notes))


def _labelled_days(folder: Path, columns: Columns | None, parts_are_days: bool) -> tuple[list[Day], list[str]]:
    passed_over: dict[Path, NotALog] = {}
    found = _days_in(folder, columns, parts_are_days, passed_over)
    days = [day for day in found if any(part.is_labelled for part in day.parts)]
    files = [file for day in found for file in day.files]
    markers = [parent / name for parent in {file.parent for file in files} for name in SPARK_FILES]
    notes = describe_unused(folder, markers + files)
    if found and not days:
        raise unlabelled(found[0].parts[0])
    if not days:
        tables = [file for file in passed_over if not DOCUMENT.fullmatch(file.name)]
        reasons = [str(passed_over[max(tables, key=lambda file: file.stat().st_size)])] if tables else notes
        raise InputError(" ".join([f"{folder} holds no labelled click log.", *reasons]))
    if names := [day.path.name for day in found if day not in days]:
        notes.insert(0, f"Left out, as unlabelled: {listing(names)}.")
    sources = [part for day in days for part in day.parts]
    for source in sources:
        if not source.is_labelled:
            raise unlabelled(source)
    if len({source.has_bags for source in sources}) > 1:
        raise InputError(f"In {folder}, only some days have multi-hot ids.")
    if len({source.is_transformed for source in sources}) > 1:
        kinds = {x.is_transformed: x.path for x in sources if len(x.paths) > 1 or x.table.sample([0])[0]}  # with rows
        if len(kinds) > 1:
            raise InputError(f"Of {kinds[True]} and {kinds[False]}, only one has its dense values already transformed.")
    return days, notes


def _days_in(
    folder: Path, columns: Columns | None, parts_are_days: bool, passed_over: dict[Path, NotALog], depth: int = 0
) -> list[Day]:
    """Return the logs in the folder. Failing those, its folders of days, or what a lone folder or `data` holds."""
    sources, folders = _sources_in(folder, columns, passed_over), [path for path in entries(folder) if path.is_dir()]
    days = [Day(source.stem, source.path, (source,)) for source in sources]
    if sources and not parts_are_days and all(PART.fullmatch(source.path.name) for source in sources):
        days = [Day(folder.resolve().name, folder, tuple(sources))]
    for path in folders:
        if split_mentioned(path.name) or (not sources and re.search(r"[\d=]", path.name)):
            parts = _parts_in(path, columns, passed_over)
            days += [Day(path.name, path, tuple(parts))] if parts else []
    if sources or len(days) > 1:
        return days
    below = [day.path for day in days] or [path for path in folders if len(folders) == 1 or path.name == "data"]
    return _days_in(below[0], columns, parts_are_days, passed_over, depth + 1) if below and depth < MAX_DEPTH else []


def _parts_in(folder: Path, columns: Columns | None, passed_over: dict[Path, NotALog]) -> list[Source]:
    """Return a day's files, and then those of its own partitions, such as hour=0."""
    parts = _sources_in(folder, columns, passed_over)
    partitions = [path for path in entries(folder) if path.is_dir() and ("=" in path.name or split_named(path.name))]
    for partition in sorted(partitions, key=lambda path: _by_numbers(path.name)):
        parts += _parts_in(partition, columns, passed_over)
    return parts


def _sources_in(folder: Path, columns: Columns | None, passed_over: dict[Path, NotALog]) -> list[Source]:
    found: dict[Path, Source] = {}
    files = [file for file in entries(folder) if file.is_file() and file.name not in SPARK_FILES]
    for file in files:
        try:
            source = open_source(file, columns)
            found[source.path] = source
        except NotALog as error:
            passed_over[file] = error
    # Rows would be lost with a part that failed to download, or with one table of a series or of the splits.
    series = {_pattern(source.path.name) for source in found.values()}
    for file in filter(passed_over.__contains__, files):
        is_a_split = found and split_named(ENDINGS.sub("", file.name))
        if PART.fullmatch(file.name) or _pattern(file.name) in series or is_a_split:
            raise passed_over[file]
    sources = sorted(found.values(), key=lambda source: _by_numbers(source.stem))
    for a, b in pairwise(sources):
        if a.stem.lower() == b.stem.lower():
            raise InputError(f"{a.path} and {b.path} seem to be the same day. Keep one, or set dataset.path to one.")
    return sources


def _with_declared_splits(days: list[Day], root: Path, keys: SplitKeys) -> list[Day]:
    """Order the days by split and date. One whose parts or rows are of several splits becomes a day for each."""
    sources = [part for day in days for part in day.parts]
    named = {source.path: split_mentioned(source.path.relative_to(root).as_posix()) for source in sources}
    if len(set(named.values())) == 1:  # A name that all files share sets none apart.
        named = dict.fromkeys(named)
    unnamed = [day for day in days if not any(named[part.path] for part in day.parts)]
    if "train" in named.values() and None in named.values():
        others = listing([path.name for path, split in named.items() if split is None])
        raise InputError(f"{root} has files that are named for a split, but also {others}. Rename or move those.")
    ordered = _by_date(unnamed) + sorted((day for day in days if day not in unnamed), key=lambda d: _by_numbers(d.stem))

    by_split: dict[str | None, list[Day]] = defaultdict(list)
    for day in ordered:
        parts = defaultdict(list)
        for part in day.parts:
            taken = {place for place in part.places if place is not None}
            found = find_split_columns(part.table, taken, keys, named[part.path])
            for split in SPLITS if found else [named[part.path]]:
                parts[split].append(replace(part, split=split, split_columns=found))
        for split, own in parts.items():
            by_split[split].append(Day(f"{day.stem}_{split}" if len(parts) > 1 else day.stem, day.path, tuple(own)))
    return [day for split in (None, *SPLITS) for day in by_split[split]]


def _by_date(days: list[Day]) -> list[Day]:
    """Order days by the dates in their names, or else by their numbers. Refuse names that leave the order open."""
    if len(days) < 2:
        return days
    patterns = [_pattern(day.stem) for day in days]
    if len(set(patterns)) > 1:
        usual = max(patterns, key=patterns.count)
        strays = listing([day.path.name for day, pattern in zip(days, patterns, strict=True) if pattern != usual])
        raise InputError(
            f"{days[0].path.parent}: {strays} is named unlike {days[patterns.index(usual)].path.name}, so the order of "
            "the days is not known. Move away what is no day, or name the files like day_1, 2024-01-31 or test."
        )
    days = sorted(days, key=lambda day: _by_numbers(day.stem))
    names = [[_as_number(part) for part in DATE_PARTS.findall(day.stem.lower())] for day in days]
    orders = {order for form in DATE_FORMS if (order := _order_in(form, names))}
    if len(orders) > 1:
        shown = listing([day.path.name for day in days], 4)
        raise InputError(f"The dates of {shown} can be read in several orders. Name the days like 2024-01-31.")
    return [days[k] for k in orders.pop()] if orders else days


def _order_in(form: str, names: Sequence[list[str]]) -> tuple[int, ...]:
    """Return the order of the names if all start with a date of that form, and otherwise nothing."""
    n_parts, has_year = form.count(" ") + 1, "y" in form.lower()
    with suppress(ValueError):
        texts = [" ".join(name[:n_parts]) for name in names]
        dates = [
            datetime.strptime(text if has_year else f"{text} 2000", form if has_year else f"{form} %Y")
            for text in texts
        ]
        # Without a year or a month's name, only digits in pairs are a date: day_1_2 is a day and a part.
        is_exact = all(text == date.strftime(form) for text, date in zip(texts, dates, strict=True))
        is_plain = "M" in form or ("%Y" in form and n_parts > 1)
        if all(1990 <= date.year < 2090 for date in dates) and (is_exact or is_plain):
            if not has_year:  # The year may have turned among them.
                months = sorted({date.month for date in dates})
                first = max(pairwise([months[-1] - 12, *months]), key=lambda pair: pair[1] - pair[0])[1]
                dates = [date.replace(year=2004) if date.month < first else date for date in dates]
            return tuple(sorted(range(len(dates)), key=dates.__getitem__))
    return ()


def _as_number(part: str) -> str:
    return part if part.isdecimal() else f"M{[name[:3] for name in MONTHS].index(part[:3]) + 1}"


def _pattern(name: str) -> str:
    """Return what the names of one series have in common, such as day_# or, for Hive's partitions, the key."""
    return "part" if PART.fullmatch(name) else DATE_PARTS.sub("#", name.lower().partition("=")[0])


def _by_numbers(stem: str) -> list[str | int]:
    """Sort key: day_10 follows day_9."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", stem.lower()))]
