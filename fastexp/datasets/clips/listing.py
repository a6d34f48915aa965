"""Listing the clips of a table, or of a folder with a subfolder for each class."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastexp.datasets.audio import SUFFIXES
from fastexp.datasets.clips.columns import NO_VALUE, PATH_COLUMNS, ClipTable, ColumnKeys, Span
from fastexp.datasets.files import describe_unused, find_files, refuse_archive
from fastexp.datasets.m4a import M4A, can_read
from fastexp.datasets.splits import split_named
from fastexp.metrics.trials import looks_like_trials
from fastexp.support.errors import InputError, listing

LABEL_COLUMNS = ("label", "target", "class", "classid", "category", "speaker")
PROBED_ROWS = 50
CLIP_SUFFIXES = (*SUFFIXES, M4A)


class Clip(NamedTuple):
    path: Path
    name: str
    """The path as the user wrote it, or relative to their folder."""
    label: str | None
    """Empty if the table's label is missing. None in prediction, which needs no labels."""
    split: str = "train"
    line: int | None = None
    span: Span = Span()
    is_query: bool = True
    is_gallery: bool = True
    category: str = ""
    """The group of classes that its own belongs to, if the table says."""


@dataclass
class Listing:
    clips: list[Clip]
    notes: list[str] = field(default_factory=list)


def list_clips(path: Path, keys: ColumnKeys, audio_path: Path | None = None) -> Listing:
    if not path.is_dir():
        if path.suffix.lower() in CLIP_SUFFIXES:
            raise InputError(f"{path} is one clip. dataset.path is a folder with a folder for each class, or a table.")
        return _from_table(path, keys, audio_path)
    given = vars(keys) | {"section": None, "audio_path": audio_path}
    for key in (key for key, value in given.items() if value is not None):
        raise InputError(f"dataset.{key} is for a table, but {path} is a folder.")
    return _from_folders(path)


def list_unlabelled(path: Path, keys: ColumnKeys, audio_path: Path | None) -> Listing:
    """List the clips to predict on: one audio file, all those below a folder, or those in a table."""
    if path.is_dir():
        files = _audio_below(path)
        return Listing([Clip(f, f.relative_to(path).as_posix(), None) for f in files], describe_unused(path, files))
    if path.suffix.lower() in CLIP_SUFFIXES:
        return Listing([Clip(path, path.name, None)])
    if looks_like_trials(path):
        raise InputError(f"{path} is a list of trials. Pass the clips as INPUT, and task.trials_path={path}")
    clips = _clips_of(table := ClipTable(path, keys), audio_path)
    return Listing(clips, table.notes + _unused_columns(table))


def _audio_below(folder: Path) -> list[Path]:
    """Among other audio, an M4A is left out if it has been converted already, or cannot be read."""
    if not (files := find_files(folder, CLIP_SUFFIXES)):
        problem = f"{folder} holds no audio: no file in or below it ends in {', '.join(CLIP_SUFFIXES)}."
        raise InputError(" ".join([problem, *describe_unused(folder, [])]))
    m4as = {file for file in files if file.suffix.lower() == M4A}
    if not m4as or len(m4as) == len(files):
        return files
    converted = {file.with_suffix("") for file in files if file not in m4as}
    return [file for file in files if file not in m4as or (file.with_suffix("") not in converted and can_read(file))]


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
    notes = [f"The labels are the folders' names.{hint}"] if tables else []
    return Listing(clips, notes + describe_unused(root, (clip.path for clip in clips)))


def _from_table(path: Path, keys: ColumnKeys, audio_path: Path | None) -> Listing:
    refuse_archive(path)
    clips = _clips_of(table := ClipTable(path, keys), audio_path)
    if (label_column := table.find(LABEL_COLUMNS, "label_column")) is None:
        raise InputError(
            f"{path} has no column label. Set dataset.label_column to one of: {listing(table.header, 20)}."
        )
    columns = table.column(label_column), table.flags("isquery"), table.flags("isgallery"), table.splits()
    for k, (label, is_query, is_gallery, split) in enumerate(zip(*columns, strict=True)):
        clip = clips[k]._replace(label="" if label in NO_VALUE else label, split=split)
        clips[k] = clip._replace(is_query=is_query is not False, is_gallery=is_gallery is not False)
    if label_column != "category":
        categories = ("" if category in NO_VALUE else category for category in table.column("category"))
        clips = [clip._replace(category=category) for clip, category in zip(clips, categories, strict=True)]
    if table.find(["sequence"]):
        raise InputError(
            f"{path} has a column `sequence`, which asks that a query not retrieve clips of its own recording. "
            "fastexp's scores would count those. To accept that, set 'dataset.ignore_columns=[sequence]'."
        )
    return Listing(clips, table.notes + _unused_columns(table))


def _unused_columns(table: ClipTable) -> list[str]:
    if not (unused := table.unused()):
        return []
    advice = "dataset.split_column, start_column, end_column or duration_column"
    if table.keys.section == "dataset":
        return [f"Columns that are not used: {listing(unused, 100)}. If one holds the splits or a span, set {advice}."]
    return [f"Columns that are not used: {listing(unused, 100)}. A span's are called start_time and end_time."]


def _clips_of(table: ClipTable, audio_path: Path | None) -> list[Clip]:
    """The files are in the first likely folder that holds any of the first clips, such as ESC-50's ../audio."""
    if audio_path is not None and not audio_path.is_dir():
        raise InputError(f"The audio_path {audio_path} is not a folder.")
    names, folds = table.column(table.find(PATH_COLUMNS)), table.column("fold", peek=True)
    here = table.path.absolute().parent
    roots = [here, here / "audio", here.parent / "audio", here.parent] if audio_path is None else [audio_path]
    folders = [f"{root}{below}" for root in roots for below in ("", "/fold\0")]
    probed = list(zip(names[:PROBED_ROWS], folds, strict=False))
    folder = next((f for f in folders if any(_locate(f, *row).is_file() for row in probed)), folders[0])
    rows = zip(table.rows, names, folds, table.spans(), strict=True)
    return [Clip(_locate(folder, name, fold), name, None, line=row.line, span=span) for row, name, fold, span in rows]


def _locate(folder: str, name: str, fold: str) -> Path:
    path = Path(folder.replace("\0", fold), Path(name).expanduser() if name[:2] == "~/" else name)
    return Path(str(path).replace("\\", "/")) if "\\" in name and not path.is_file() else path
