"""What the columns of a table of clips mean: the usual spellings, and the keys that name any other."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from fastexp.datasets.splits import FLAGS, FOLD_COLUMNS, SplitKeys, find_split_columns, split_named
from fastexp.formats.tables import NO_VALUE, column_name, counting, has_decimal_commas, open_table
from fastexp.support.errors import InputError, listing
from fastexp.support.spelling import SPREADSHEET_ERRORS, holds_several, respell

PATH_COLUMNS = ("path", "filepath", "filename", "file", "audiopath", "audiofilepath", "audio", "wav", "slicefilename")
LABEL_COLUMNS = ("label", "target", "class", "classid", "category", "speaker")
NO_LABEL = (*SPREADSHEET_ERRORS, "#N/A", "", "None", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL")

SpanUnit = Literal["seconds", "milliseconds", "samples"]
UNITS: dict[str, SpanUnit] = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("sample", "samples"), "samples"),
}
SPAN_COLUMN = re.compile(
    r"(clip|seg|segment)?(?P<word>start|begin|onset|offset|end|stop|duration)(?P<time>time)?"
    rf"(in)?(?P<unit>{'|'.join(UNITS)})?"
)
SPAN_WORDS = {
    "start": ("start", "begin", "onset", "offset"),
    "end": ("end", "stop", "offset"),
    "duration": ("duration",),
}


@dataclass(frozen=True)
class ColumnKeys(SplitKeys):
    """The config keys of these names. `section` says where they are set."""

    section: str = "dataset"
    path_column: str | None = None
    label_column: str | None = None
    start_column: str | None = None
    end_column: str | None = None
    duration_column: str | None = None
    span_unit: SpanUnit | None = None
    trusted_columns: Sequence[str] | None = None


class Span(NamedTuple):
    start: float = 0.0
    end: float | None = None
    in_samples: bool = False
    """Otherwise in seconds."""


class ClipTable:
    """A table that is read a column at a time, and that keeps track of the columns that have been read."""

    def __init__(self, path: Path, keys: ColumnKeys) -> None:
        given = [name for name in (keys.path_column, keys.label_column) if name]
        self.path, self.keys = path, keys
        self.table = open_table(path, counting([*PATH_COLUMNS, *LABEL_COLUMNS, *given]))
        if not self.table.names:
            raise InputError(f"{path} is empty.")
        self.table.check_size()
        self._ignored = keys.ignored(self.table)
        self._used, self._notes = set(self._ignored), list[str]()
        self._path_place = self.find(PATH_COLUMNS, "path_column")
        if self._path_place is None:
            names = listing(self.table.names if any(self.table.names) else next(iter(self.table.first_rows()), []), 50)
            key = f"{keys.section}.path_column"
            raise InputError(f"{path} has no header with a column `path`. Add one, or set {key} to one of: {names}.")
        rows = list(self.table.rows([self._path_place]))
        if not rows:
            raise InputError(f"{path} has a header, but no rows.")
        self.lines, self.paths = [line for line, _ in rows], [cells[0] for _, cells in rows]
        # Hugging Face's Parquet files hold each clip's bytes.
        embedded = [place for place, name in enumerate(self.table.names) if name.endswith(".bytes")]
        self.bytes_place = embedded[0] if embedded else None
        self._used.update([self._path_place, *embedded[:1]])

    def find(self, usual: Sequence[str], key: str | None = None) -> int | None:
        """Return the place of the column that the key names or, if that is unset, of the first of the usual ones."""
        given = getattr(self.keys, key) if key else None
        if given is not None:
            return self.table.require(str(given), f"{self.keys.section}.{key}")
        return next((k for k in map(self.table.find, usual) if k is not None and k not in self._ignored), None)

    def column(self, place: int | None, *, peek: bool = False) -> list[str]:
        """Return its cells, or empty ones for None. With `peek`, it does not count as used."""
        if place is None:
            return [""] * len(self.lines)
        if not peek:
            self._used.add(place)
        return [cells[0] for _, cells in self.table.rows([place])]

    def notes(self) -> list[str]:
        return self._notes + self.table.notes(self._used)

    def labels(self) -> tuple[list[str], list[str]]:
        """Return each row's label and its category, which are empty where they are missing."""
        place, of_categories = self.find(LABEL_COLUMNS, "label_column"), self.find(["category"])
        if place is None:
            raise InputError(
                f"{self.path} has no column label. Set dataset.label_column to one of: {listing(self.table.names, 50)}."
            )
        name, labels = self.table.names[place], self.column(place)
        example = None if name in (self.keys.trusted_columns or ()) else holds_several(labels)
        if example:
            raise InputError(
                f"{self.path}: the column {name} holds several labels in a cell, as in {example[:60]!r}, but a clip "
                f"has one class. If a whole cell is one class, set 'dataset.trusted_columns=[{name}]'."
            )
        if self.bytes_place is not None:  # Hugging Face's mark for a hidden label.
            labels = ["" if label == "-1" else label for label in labels]
        categories = self.column(None if of_categories == place else of_categories)
        return [*("" if x in NO_LABEL else x for x in labels)], [*("" if x in NO_LABEL else x for x in categories)]

    def flags(self, name: str) -> list[bool]:
        """Return a column of flags that are true unless they say otherwise."""
        place = self.find([name])
        cells = ["true" if cell.lower() in NO_VALUE else respell(cell).lower() for cell in self.column(place)]
        for line, cell in zip(self.lines, cells, strict=True):
            if cell not in FLAGS:
                raise self._bad_cell(line, place or 0, cell, "not true or false")
        return [FLAGS[cell] for cell in cells]

    def splits(self, own: str | None) -> list[str]:
        """Return each row's split. Ask last, since any column that is still unused may turn out to hold them."""
        found = find_split_columns(self.table, self._used, self.keys, own)
        if found is None:
            return [own or "train"] * len(self.lines)
        columns = [self.column(place) for place in found.places]
        values, name = sorted(set(columns[0]), key=lambda x: (len(x), x)), self.table.shown(found.places[0])
        for fold, split in (found.folds or {}).items():
            if fold not in map(respell, values):
                raise InputError(f"dataset.{split}_folds has {fold}, which is no row's {name}.")
        # As in ESC-50 and UrbanSound8K, where the clips of one recording share a fold.
        if found.folds is None and column_name(name) in FOLD_COLUMNS and not any(map(split_named, values)):
            folds = dict(zip(map(respell, values[:0:-1]), ("test", "val"), strict=False))
            said = " and ".join(
                f"fold {fold} {'tests' if x == 'test' else 'validates'}" for fold, x in reversed(folds.items())
            )
            self._notes += [
                f"There is no column `split`, so {said}. dataset.val_folds and test_folds change that."
            ] * bool(folds)
            found = replace(found, folds=folds)
        return found.splits(list(zip(*columns, strict=True)), self.lines)

    def spans(self) -> list[Span]:
        """Return the part of its file that each row means."""
        places: dict[str, int | None] = {}
        is_cut = self.find(["slicefilename"]) is not None  # UrbanSound8K's times are of its files' recordings.
        matches = (
            [] if is_cut else list(filter(None, (SPAN_COLUMN.fullmatch(column_name(x)) for x in self.table.names)))
        )
        for role, words in SPAN_WORDS.items():
            usual = [match[0] for word in words for match in matches if match["word"] == word]
            places[role] = self.find([x for x in usual if self.table.find(x) not in places.values()], f"{role}_column")
        if places["start"] is None and self.keys.duration_column is None:  # It is the length of the file.
            places["duration"] = None
        cells = {place: self.column(place) for place in places.values() if place is not None}
        if not cells:
            return [Span()] * len(self.lines)
        units = {place: self._unit(place, cells) for place in cells}
        in_samples, names = "samples" in units.values(), [self.table.names[place] for place in cells]
        if in_samples and len(set(units.values())) > 1:
            raise InputError(f"{self.path}: of {listing(names)}, only some count samples.")
        if not (self.keys.start_column or self.keys.end_column or self.keys.span_unit or "time" in names[0].lower()):
            self._notes.append(f"Each clip is a part of its file, by {listing(names)}, in {units[min(units)]}.")
        times = {place: self._times(place, cells[place], units[place]) for place in cells}
        columns = (times.get(-1 if place is None else place, [None] * len(self.lines)) for place in places.values())
        spans = []
        for line, start, end, duration in zip(self.lines, *columns, strict=True):
            if end is None and duration is not None:
                end = (start or 0) + duration
            if end is not None and end <= (start or 0):
                where = f"sample {end:g}" if in_samples else f"{end:g} s"
                raise InputError(f"{self.path}, line {line}: the clip ends at {where}, which is not after its start.")
            spans.append(Span(start or 0.0, end, in_samples))
        return spans

    def _unit(self, place: int, cells: dict[int, list[str]]) -> SpanUnit:
        """Whole numbers under a bare name, such as `start`, could be anything: SpeechBrain counts samples in them."""
        own, *others = (SPAN_COLUMN.fullmatch(column_name(self.table.names[k])) for k in (place, *cells))
        if self.keys.span_unit:
            return self.keys.span_unit
        if own and own["unit"]:
            return UNITS[own["unit"]]
        values = [cell for column in cells.values() for cell in column if cell.lower() not in NO_VALUE]
        says_seconds = any(match and match["time"] for match in others) or "audio_filepath" in self.table.names  # NeMo
        if says_seconds or not values or any(re.search(r"[.,]\d*[1-9]", cell) for cell in values):
            return "seconds"
        section, names = self.keys.section, ",".join(self.table.names[k] for k in cells)
        raise InputError(
            f"{self.path}: the unit of {self.table.names[place]} is not known. Set {section}.span_unit to seconds, "
            f"milliseconds or samples. To use whole files, set '{section}.ignore_columns=[{names}]'."
        )

    def _times(self, place: int, cells: list[str], unit: SpanUnit) -> list[float | None]:
        from fastexp.formats.cells import as_numbers  # Folders of clips need no Arrow.

        advice = None if unit == "seconds" else "Save the numbers without grouping."
        values = as_numbers(cells, has_decimal_commas(self.table, cells, advice)).tolist()
        for line, cell, value in zip(self.lines, cells, values, strict=True):
            if value < 0 or value == math.inf or cell.startswith("#"):
                raise self._bad_cell(line, place, cell, f"not {unit} from 0")
        return [None if math.isnan(x) else x / 1000 if unit == "milliseconds" else x for x in values]

    def _bad_cell(self, line: int, place: int, value: str, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.table.unit} {line}: {self.table.shown(place)} is {value!r}, {problem}.")
