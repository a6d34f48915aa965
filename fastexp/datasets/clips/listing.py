"""Listing the clips of a table, or of a folder with a subfolder for each class."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastexp.datasets.audio import SUFFIXES
from fastexp.datasets.files import find_files
from fastexp.datasets.splits import split_named
from fastexp.formats.tables import Row, Table, column_name, read_table
from fastexp.support.errors import InputError, listing

PATH_COLUMNS = ("path", "filepath", "filename", "file", "audiopath", "audio", "wav", "slicefilename")
LABEL_COLUMNS = ("label", "target", "class", "classid", "category", "speaker")
SPLIT_COLUMNS = ("split", "subset", "set", "partition")
SPREADSHEET_ERRORS = ("#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!")
NO_LABEL = (*SPREADSHEET_ERRORS, "", "None", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL")
FLAGS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
PROBED_ROWS = 50


class Clip(NamedTuple):
    path: Path
    name: str
    """The path as the user wrote it, or relative to their folder."""
    label: str | None
    """Empty if the table's label is missing. None in prediction, which needs no labels."""
    split: str = "train"
    line: int | None = None
    span_s: tuple[float, float | None] = (0.0, None)
    is_query: bool = True
    is_gallery: bool = True


@dataclass
class Listing:
    clips: list[Clip]
    notes: list[str] = field(default_factory=list)


def list_clips(path: Path, label_column: str | None = None, audio_path: Path | None = None) -> Listing:
    if not path.is_dir():
        if path.suffix.lower() in SUFFIXES:
            raise InputError(f"{path} is one clip. dataset.path is a folder with a folder for each class, or a table.")
        return _Columns(path, audio_path).listing(label_column)
    if label_column is not None or audio_path is not None:
        raise InputError(f"dataset.label_column and dataset.audio_path are for a table, but {path} is a folder.")
    return _from_folders(path)


def list_unlabelled(path: Path, audio_path: Path | None) -> list[Clip]:
    """List the clips to predict on: one audio file, all those below a folder, or those in a table."""
    if path.is_dir():
        return [Clip(file, file.relative_to(path).as_posix(), None) for file in _audio_below(path)]
    if path.suffix.lower() in SUFFIXES:
        return [Clip(path, path.name, None)]
    return list(_Columns(path, audio_path).clips())


def _audio_below(folder: Path) -> list[Path]:
    if not (files := find_files(folder, SUFFIXES)):
        raise InputError(f"{folder} holds no audio: no file in or below it ends in {', '.join(SUFFIXES)}.")
    return files


def _from_folders(root: Path) -> Listing:
    names = [file.relative_to(root) for file in _audio_below(root)]
    splits = {folder: split_named(folder) for folder in sorted({name.parts[0] for name in names})}
    has_splits = "train" in splits.values() or all(splits.values())
    if has_splits and not all(splits.values()):
        others = listing([folder for folder, split in splits.items() if split is None])
        raise InputError(f"{root} has folders for splits, but also {others}. Move those elsewhere, or use a table.")
    tables = [table.relative_to(root).as_posix() for table in find_files(root, (".csv", ".tsv"))]
    hint = f" To take the labels from a table, set dataset.path to it: {listing(tables, 3)}." if tables else ""
    if loose := [name.as_posix() for name in names if len(name.parts) < 2 + has_splits]:
        raise InputError(f"{root}: each clip must lie in a folder named for its class, unlike {listing(loose)}.{hint}")
    split_of = {folder: (has_splits and split) or "train" for folder, split in splits.items()}
    clips = [Clip(root / name, name.as_posix(), name.parts[has_splits], split_of[name.parts[0]]) for name in names]
    if len({clip.label for clip in clips}) < 2:
        raise InputError(f"{root} has only one class, the folder {clips[0].label}.{hint}")
    if all(re.fullmatch(r"fold\W?\d+", clip.label or "", re.IGNORECASE) for clip in clips):
        raise InputError(f"The folders in {root} are folds, not classes. Set dataset.path to the table of labels.")
    return Listing(clips, [f"The labels are the folders' names.{hint}"] if tables else [])


class _Columns:
    """A table of clips. Its header is the first row that names a path column."""

    def __init__(self, path: Path, audio_path: Path | None) -> None:
        self._path = path
        self._table: Table = read_table(path)
        rows = self._table.rows
        start = next((k for k, row in enumerate(rows) if set(map(column_name, row.cells)) & {*PATH_COLUMNS}), None)
        if start is None:
            raise InputError(f"{path} has no header with a column `path` (or `filename`, or `file`).")
        self._header, self._rows = rows[start].cells, rows[start + 1 :]
        self._names = list(map(column_name, self._header))
        self._rows = [row for row in self._rows if row.cells != self._header]  # Joined tables repeat their header.
        if not self._rows:
            raise InputError(f"{path} has a header, but no rows.")
        for row in self._rows:
            if len(row.cells) > len(self._header):
                raise InputError(
                    f"{path}, line {row.line} has {len(row.cells)} cells, but the header has {len(self._header)}. "
                    "Put quotes around a value that holds the separator."
                )
        self._path_column = next(name for name in PATH_COLUMNS if name in self._names)
        self._folder = self._find_audio(audio_path)

    def clips(self) -> Iterator[Clip]:
        for row in self._rows:
            name = self._cell(row, self._path_column)
            yield Clip(self._locate(row, self._folder), name, None, line=row.line, span_s=self._span_s(row))

    def listing(self, label_column: str | None) -> Listing:
        wanted = LABEL_COLUMNS if label_column is None else [column_name(label_column)]
        if not (found := [name for name in wanted if name in self._names]):
            raise InputError(
                f"{self._path} has no column {label_column or 'label'}. "
                f"Set dataset.label_column to one of: {listing(self._header, 20)}."
            )
        notes, splits = self._splits()
        if "sequence" in self._names:
            notes.append("The column `sequence` is not used: a query may retrieve clips of its own recording.")
        if {"start", "onset"} & {*self._names} and "slicefilename" not in self._names:  # UrbanSound8K's clips are cut.
            notes.append("Each file is used whole. To cut clips from files, call the columns start_time and end_time.")
        clips = []
        for row, clip, split in zip(self._rows, self.clips(), splits, strict=True):
            label = "" if self._cell(row, found[0]) in NO_LABEL else self._cell(row, found[0])
            is_query, is_gallery = self._flag(row, "isquery"), self._flag(row, "isgallery")
            clips.append(clip._replace(label=label, split=split, is_query=is_query, is_gallery=is_gallery))
        return Listing(clips, notes)

    def _splits(self) -> tuple[list[str], list[str]]:
        if column := next((name for name in SPLIT_COLUMNS if name in self._names), None):
            splits = [split_named(self._cell(row, column)) for row in self._rows]
            if column == "split" or any(splits):
                for row in (row for row, split in zip(self._rows, splits, strict=True) if split is None):
                    value = self._cell(row, column)
                    raise InputError(f"{self._path}, line {row.line}: {column} is {value!r}, not train, val or test.")
                return [], list(filter(None, splits))
        folds = [self._cell(row, "fold") for row in self._rows]
        if len(distinct := sorted(set(folds) - {""}, key=lambda fold: (len(fold), fold))) < 2:
            return [], ["train"] * len(folds)
        roles = dict(zip(distinct[:0:-1], ("test", "val"), strict=False))  # Clips of one recording share a fold.
        said = " and ".join(
            f"fold {fold} {'tests' if split == 'test' else 'validates'}" for fold, split in reversed(roles.items())
        )
        return [f"There is no column `split`, so {said}."], [roles.get(fold, "train") for fold in folds]

    def _find_audio(self, given: Path | None) -> str:
        """The first candidate folder that holds any of the first clips. ESC-50 and UrbanSound8K use ../audio."""
        if given is not None and not given.is_dir():
            raise InputError(f"The audio_path {given} is not a folder.")
        here = self._path.absolute().parent
        roots = [here, here / "audio", here.parent / "audio", here.parent] if given is None else [given]
        folders = [f"{root}{below}" for root in roots for below in ("", "/fold\0")]
        probed = self._rows[:PROBED_ROWS]
        return next((f for f in folders if any(self._locate(row, f).is_file() for row in probed)), folders[0])

    def _locate(self, row: Row, folder: str) -> Path:
        name = self._cell(row, self._path_column)
        path = Path(
            folder.replace("\0", self._cell(row, "fold")), Path(name).expanduser() if name[:2] == "~/" else name
        )
        return Path(str(path).replace("\\", "/")) if "\\" in name and not path.is_file() else path

    def _cell(self, row: Row, name: str) -> str:
        if self._names.count(name) > 1:
            raise InputError(f"{self._path} has {self._names.count(name)} columns called {name}.")
        place = self._names.index(name) if name in self._names else len(row.cells)
        return row.cells[place] if place < len(row.cells) else ""

    def _flag(self, row: Row, name: str) -> bool:
        if (value := self._cell(row, name)) not in NO_LABEL and value.lower() not in FLAGS:
            column = self._header[self._names.index(name)]
            raise InputError(f"{self._path}, line {row.line}: {column} is {value!r}, not true or false.")
        return FLAGS.get(value.lower(), True)

    def _span_s(self, row: Row) -> tuple[float, float | None]:
        start, end, duration = (self._seconds(row, name) for name in ("starttime", "endtime", "duration"))
        end = start + duration if end is None and start is not None and duration is not None else end
        if end is not None and end <= (start or 0):
            raise InputError(
                f"{self._path}, line {row.line}: the clip ends at {end:g} s, which is not after its start."
            )
        return start or 0.0, end

    def _seconds(self, row: Row, name: str) -> float | None:
        if (text := self._cell(row, name)) in NO_LABEL or (name == "duration" and "starttime" not in self._names):
            return None
        try:
            seconds = self._table.number(text)
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            column = self._header[self._names.index(name)]
            raise InputError(f"{self._path}, line {row.line}: {column} is {text!r}, not seconds from 0.")
        return seconds
