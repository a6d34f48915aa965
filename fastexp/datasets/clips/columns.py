"""What the columns of a table of clips mean: the usual spellings, and the keys that name any other."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from fastexp.datasets.splits import SPLIT_COLUMNS, split_named
from fastexp.formats.tables import Row, column_name, read_table
from fastexp.support.errors import InputError, listing

PATH_COLUMNS = ("path", "filepath", "filename", "file", "audiopath", "audiofilepath", "audio", "wav", "slicefilename")
FOLD_COLUMNS = ("fold", "kfold", "cvfold", "foldid")
SPREADSHEET_ERRORS = ("#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!")
NO_VALUE = (*SPREADSHEET_ERRORS, "", "None", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL")
IGNORED = "-"
FLAGS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}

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
class ColumnKeys:
    """The config keys of these names. `section` says where they are set."""

    section: str = "dataset"
    label_column: str | None = None
    split_column: str | None = None
    val_folds: Sequence[int | str] | None = None
    test_folds: Sequence[int | str] | None = None
    start_column: str | None = None
    end_column: str | None = None
    duration_column: str | None = None
    span_unit: SpanUnit | None = None
    ignore_columns: Sequence[str] | None = None


class Span(NamedTuple):
    start: float = 0.0
    end: float | None = None
    in_samples: bool = False
    """Otherwise in seconds."""


class ClipTable:
    """Its header is the first row that names a path column. It keeps track of the columns that have been read."""

    def __init__(self, path: Path, keys: ColumnKeys) -> None:
        self.path, self.keys, self._table = path, keys, read_table(path)
        rows = self._table.rows
        start = next((k for k, row in enumerate(rows) if set(map(column_name, row.cells)) & {*PATH_COLUMNS}), None)
        if start is None:
            raise InputError(f"{path} has no header with a column `path` (or `filename`, or `file`).")
        self.header = rows[start].cells
        self.rows = [row for row in rows[start + 1 :] if row.cells != self.header]  # Joined tables repeat their header.
        self.notes = [f"{path.name}: {start} row(s) above the header are left out."] if start else []
        if not self.rows:
            raise InputError(f"{path} has a header, but no rows.")
        for row in (row for row in self.rows if len(row.cells) > len(self.header)):
            raise InputError(
                f"{path}, line {row.line} has {len(row.cells)} cells, but the header has {len(self.header)}. "
                "Put quotes around a value that holds the separator."
            )
        ignored = set(map(column_name, keys.ignore_columns or ()))
        self._names = [IGNORED if name in ignored else name for name in map(column_name, self.header)]
        self._read = {IGNORED}

    def find(self, usual: Sequence[str], key: str | None = None) -> str | None:
        """The column that the key names or, if that is unset, the first of the usual ones."""
        if key is None or (given := getattr(self.keys, key)) is None:
            return next((name for name in usual if name in self._names), None)
        if column_name(given) not in self._names:
            advice = f"Set {self.keys.section}.{key} to one of: {listing(self.header, 20)}."
            raise InputError(f"{self.path} has no column {given}. {advice}")
        return column_name(given)

    def column(self, name: str | None, *, peek: bool = False) -> list[str]:
        """Its cells, or empty ones if there is no such column. With `peek`, it does not count as used."""
        if name is None or name not in self._names:
            return [""] * len(self.rows)
        if not peek:
            if self._names.count(name) > 1:
                raise InputError(f"{self.path} has {self._names.count(name)} columns called {name}.")
            self._read.add(name)
        place = self._names.index(name)
        return [row.cells[place] if place < len(row.cells) else "" for row in self.rows]

    def unused(self) -> list[str]:
        unread = [k for k, name in enumerate(self._names) if name not in self._read]
        return [self.header[k] or f"column {k + 1}" for k in unread]

    def flags(self, name: str) -> list[bool | None]:
        for row, value in zip(self.rows, self.column(name), strict=True):
            if value not in NO_VALUE and value.lower() not in FLAGS:
                raise self._bad_cell(row, name, value, "not true or false")
        return [FLAGS.get(value.lower()) for value in self.column(name)]

    def splits(self) -> list[str]:
        """Each row's split. Ask last, since any column that is still unused may turn out to hold them."""
        column = self.find((), "split_column") or self._column_of_splits()
        if self.keys.val_folds is not None or self.keys.test_folds is not None:
            return self._by_given_folds(column or self.find((*SPLIT_COLUMNS, *FOLD_COLUMNS)))
        if column and (column not in FOLD_COLUMNS or any(map(split_named, self.column(column)))):
            return self._by_names(column)
        if not column and (by_flags := self._by_flags()):
            return by_flags
        return self._by_last_folds(column or self.find(FOLD_COLUMNS))

    def _column_of_splits(self) -> str | None:
        values = {name: set(self.column(name, peek=True)) for name in self._names if name not in self._read}
        for name in (name for name in (*SPLIT_COLUMNS, *FOLD_COLUMNS) if name in values):
            is_coded = name in SPLIT_COLUMNS and 1 < len(values[name]) <= 3 and all(map(str.isdecimal, values[name]))
            if name == "split" or is_coded or any(map(split_named, values[name])):
                return name
        named = (name for name, found in values.items() if all(map(split_named, found)))
        return next((name for name in named if "train" in map(split_named, values[name])), None)

    def _by_names(self, column: str) -> list[str]:
        values = self.column(column)
        splits = {value: split_named(value) or "" for value in set(values)}
        for row, value in ((row, value) for row, value in zip(self.rows, values, strict=True) if not splits[value]):
            raise self._bad_cell(
                row,
                column,
                value,
                "not train, val or test. Say which values validate and test, as in 'dataset.val_folds=[1]' "
                f"'dataset.test_folds=[2]', or {self._how_to_ignore(column)}",
            )
        return [splits[value] for value in values]

    def _by_given_folds(self, column: str | None) -> list[str]:
        if column is None:
            raise InputError(
                f"{self.path} has no column of folds. Set dataset.split_column to one of: {listing(self.header, 20)}."
            )
        values, roles = self.column(column), dict[str, str]()
        for split, folds in {"val": self.keys.val_folds, "test": self.keys.test_folds}.items():
            for fold in map(str, folds or ()):
                if fold in roles or fold not in values:
                    problem = "is in both lists" if fold in roles else f"is no row's {self._shown(column)}"
                    raise InputError(f"dataset.{split}_folds has {fold}, which {problem}.")
                roles[fold] = split
        return [roles.get(value, "train") for value in values]

    def _by_flags(self) -> list[str] | None:
        """Columns such as is_train or is_valid. A row that is said not to train, and nothing else, tests."""
        unread = (name for name in self._names if name not in self._read)
        columns = {split: name for name in unread if (split := split_named(name.removeprefix("is")))}
        if not (flags := {split: self.flags(name) for split, name in columns.items()}):
            return None
        otherwise = "test" if "train" in flags else "train"
        order = [split for split in ("test", "val", "train") if split in flags]
        splits = [next((split for split in order if flags[split][k]), otherwise) for k in range(len(self.rows))]
        shown = " and ".join(self._shown(columns[split]) for split in flags)
        if "train" not in splits:
            advice = f"If that is no split, {self._how_to_ignore(*columns.values())}."
            raise InputError(f"{self.path}: by {shown}, no row trains. {advice}")
        counts = ", ".join(f"{splits.count(split):,} {split}" for split in dict.fromkeys(splits))
        self.notes.append(f"The splits are taken from {shown}: {counts}.")
        return splits

    def _by_last_folds(self, column: str | None) -> list[str]:
        folds = self.column(column)
        if len(distinct := sorted(set(folds) - {""}, key=lambda fold: (len(fold), fold))) < 2:
            return ["train"] * len(folds)
        roles = dict(zip(distinct[:0:-1], ("test", "val"), strict=False))  # Clips of one recording share a fold.
        said = (f"fold {fold} {'tests' if split == 'test' else 'validates'}" for fold, split in reversed(roles.items()))
        self.notes.append(
            f"There is no column `split`, so {' and '.join(said)}. dataset.val_folds and test_folds change that."
        )
        return [roles.get(fold, "train") for fold in folds]

    def spans(self) -> list[Span]:
        """The part of its file that each row means."""
        columns: dict[str, str | None] = {}
        is_cut = "slicefilename" in self._names  # UrbanSound8K's times are of the recordings that its files came from.
        matches = [] if is_cut else list(filter(None, map(SPAN_COLUMN.fullmatch, self._names)))
        for role, words in SPAN_WORDS.items():
            usual = [match[0] for word in words for match in matches if match["word"] == word]
            columns[role] = self.find([name for name in usual if name not in columns.values()], f"{role}_column")
        if columns["start"] is None and self.keys.duration_column is None:  # It is the length of the file.
            columns["duration"] = None
        if not (used := [name for name in columns.values() if name]):
            return [Span()] * len(self.rows)
        units = {name: self._unit(name, used) for name in used}
        if (in_samples := "samples" in units.values()) and len(set(units.values())) > 1:
            raise InputError(f"{self.path}: of {listing(list(map(self._shown, used)))}, only some count samples.")
        guessed = [name for name in used if name not in ("starttime", "endtime", "duration")]
        if guessed and not (self.keys.start_column or self.keys.end_column or self.keys.span_unit):
            said = ", ".join(f"{role} is {self._shown(name)}" for role, name in columns.items() if name)
            self.notes.append(f"Each clip is a part of its file: its {said}, in {units[guessed[0]]}.")
        spans = []
        for row, *values in zip(
            self.rows, *(self._times(name, units.get(name or "")) for name in columns.values()), strict=True
        ):
            start, end, duration = values
            if end is None and duration is not None and (start is not None or columns["start"] is None):
                end = (start or 0) + duration
            if end is not None and end <= (start or 0):
                where = f"sample {end:g}" if in_samples else f"{end:g} s"
                raise InputError(
                    f"{self.path}, line {row.line}: the clip ends at {where}, which is not after its start."
                )
            spans.append(Span(start or 0.0, end, in_samples))
        return spans

    def _unit(self, name: str, used: list[str]) -> SpanUnit:
        """Whole numbers under a bare name, such as `start`, could be anything: SpeechBrain counts samples in them."""
        own, *others = (SPAN_COLUMN.fullmatch(column) for column in (name, *used))
        if self.keys.span_unit:
            return self.keys.span_unit
        if own and own["unit"]:
            return UNITS[own["unit"]]
        cells = [cell for column in used for cell in self.column(column) if cell not in NO_VALUE]
        if (
            any(match and match["time"] for match in others)
            or not cells
            or any(re.search(r"[.,]\d*[1-9]", c) for c in cells)
        ):
            return "seconds"
        raise InputError(
            f"{self.path}: the unit of {self._shown(name)} is not known. Set {self.keys.section}.span_unit to seconds, "
            f"milliseconds or samples. To use whole files, {self._how_to_ignore(*used)}."
        )

    def _times(self, name: str | None, unit: SpanUnit | None) -> list[float | None]:
        times: list[float | None] = []
        for row, text in zip(self.rows, self.column(name), strict=True):
            try:
                value = None if text in NO_VALUE else self._table.number(text)
            except ValueError:
                value = math.nan
            if value is not None and not 0 <= value < math.inf:
                raise self._bad_cell(row, name or "", text, f"not {unit} from 0")
            times.append(value / 1000 if value and unit == "milliseconds" else value)
        return times

    def _shown(self, name: str) -> str:
        return self.header[self._names.index(name)]

    def _how_to_ignore(self, *names: str) -> str:
        return f"set '{self.keys.section}.ignore_columns=[{','.join(names)}]'"

    def _bad_cell(self, row: Row, name: str, value: str, problem: str) -> InputError:
        return InputError(f"{self.path}, line {row.line}: {self._shown(name)} is {value!r}, {problem}.")
