"""Listing clips: from tables, from Kaldi's data folders, or from a folder with a subfolder for each class."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fastexp.datasets.audio import M4A, SUFFIXES, can_read
from fastexp.datasets.clips.columns import LABEL_COLUMNS, NO_LABEL, ClipTable, ColumnKeys, Span
from fastexp.datasets.clips.tars import named_shards, read_samples
from fastexp.datasets.files import describe_unused, entries, find_files
from fastexp.datasets.splits import SPLIT_COLUMNS, held_out_of, split_mentioned, split_named, splits_by_lists
from fastexp.formats.tables import NUMBER, TABLE_ENDING, Table, column_name
from fastexp.formats.text import read_lines
from fastexp.metrics.trials import looks_like_trials
from fastexp.storage.cache import DIGESTS
from fastexp.storage.digests import Digests
from fastexp.support.errors import InputError, listing
from fastexp.support.machine import default_cache_dir
from fastexp.support.spelling import holds_several

PROBED_ROWS = 50
CLIP_SUFFIXES = (*SUFFIXES, M4A)
NOT_A_CLASS = "_background_noise_"  # of Speech Commands


class Embedded(NamedTuple):
    """Where a Parquet file holds a clip's bytes."""

    table: Table
    place: int
    row: int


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
    utterance: str = ""
    """Kaldi's id."""
    embedded: Embedded | None = None
    is_held_out: bool = False
    """Whether it validates although the data has it train."""
    digest: str = ""
    """Of its audio, if that lies in a tar file."""

    @property
    def file(self) -> object:
        """What the clips of one file have in common."""
        return (self.embedded.table.path, self.embedded.row) if self.embedded else os.path.normpath(str(self.path))


@dataclass
class Listing:
    clips: list[Clip]
    notes: list[str] = field(default_factory=list)
    shards: list[Path] = field(default_factory=list)


def list_clips(path: Path, keys: ColumnKeys, audio_path: Path | None, digests: Digests) -> Listing:
    if path.suffix.lower() in CLIP_SUFFIXES and not path.is_dir():
        raise InputError(f"{path} is one clip. dataset.path is a folder with a folder for each class, or a table.")
    sources = _tables_at(path)
    shards = [] if path.is_dir() and sources else _shards_at(path)
    if shards:
        return _from_shards(path, shards, keys, audio_path, digests)
    if not sources:
        given = [key for key, value in (vars(keys) | {"section": None, "audio_path": audio_path}).items() if value]
        if given:
            raise InputError(f"dataset.{given[0]} is for a table, but {path} is a folder.")
        return _from_folders(path)
    named = {source: split_mentioned(source.name) for source in sources}
    found = Listing([])
    for source, split in named.items():  # A name that all share sets none apart.
        own = split if len(set(named.values())) > 1 else None
        part = _from_kaldi(source, own, audio_path) if source.is_dir() else _from_table(source, own, keys, audio_path)
        found = Listing(found.clips + part.clips, found.notes + part.notes)
    if path.is_dir() and path not in sources:
        found.notes += describe_unused(path, [*sources, *(clip.path for clip in found.clips)])
    return Listing(found.clips, list(dict.fromkeys(found.notes)))


def list_unlabelled(path: Path, keys: ColumnKeys, audio_path: Path | None) -> Listing:
    """List the clips to predict on: one audio file, all those below a folder, or those of a table or of Kaldi's."""
    if path.name == "wav.scp" or (path / "wav.scp").is_file():
        return Listing(_kaldis_clips(path if path.is_dir() else path.parent, audio_path))
    if shards := _shards_at(path):
        samples = [x for own in read_samples(shards, Digests(default_cache_dir() / DIGESTS)) for x in own]
        return Listing([Clip(x.audio, x.key, None) for x in samples], describe_unused(path, shards))
    if path.is_dir():
        files = _audio_below(path)
        return Listing([Clip(f, f.relative_to(path).as_posix(), None) for f in files], describe_unused(path, files))
    if path.suffix.lower() in CLIP_SUFFIXES:
        return Listing([Clip(path, path.name, None)])
    if looks_like_trials(path):
        raise InputError(f"{path} is a list of trials. Pass the clips as INPUT, and task.trials_path={path}")
    table = ClipTable(path, keys)
    return Listing(_clips_of(table, audio_path), table.notes())


@contextmanager
def unpacked(clips: Sequence[Clip], scratch: Path | None = None) -> Iterator[list[Clip]]:
    """Yield the clips with a temporary file for each whose bytes a Parquet file holds."""
    clips, places = list(clips), {k: clip.embedded for k, clip in enumerate(clips) if clip.embedded}
    with TemporaryDirectory(dir=scratch) as folder:
        for (table, place), numbers in groupby(places, lambda k: places[k][:2]):
            from fastexp.formats.cells import Reader  # Folders of clips need no Arrow.

            wanted = {places[k].row: k for k in numbers}
            for block in (cut() for cut in Reader(table, [place]).blocks()):
                for row, content in zip(block.numbers, block.columns[0].to_pylist(), strict=True):
                    if row in wanted and content is not None:
                        k = wanted[row]
                        clips[k] = clips[k]._replace(path=Path(folder, f"{k}{clips[k].path.suffix}"))
                        clips[k].path.write_bytes(content)
        yield clips


def _shards_at(path: Path) -> list[Path]:
    """Return the tar files that `path` names, or that it holds in place of audio."""
    if not path.is_dir():
        return named_shards(path)
    files = find_files(path, (".tar", *CLIP_SUFFIXES))
    return files if all(file.suffix.lower() == ".tar" for file in files) else []


def _from_shards(
    path: Path, shards: list[Path], keys: ColumnKeys, audio_path: Path | None, digests: Digests
) -> Listing:
    # A shard's name or folder gives its split, or else a sample's field does.
    given = vars(keys) | {"audio_path": audio_path}
    for key in given.keys() - {"section", "label_column", "split_column", "ignore_columns", "trusted_columns"}:
        if given[key]:
            raise InputError(f"dataset.{key} is for a table, but {path} is tar shards.")
    names = [shard.relative_to(path if path.is_dir() else path.parent).as_posix() for shard in shards]
    splits = list(map(split_mentioned, names))
    if "train" in splits and None in splits:
        raise InputError(f"{path} has shards that are named for a split, but also {names[splits.index(None)]}.")
    by_shard = read_samples(shards, digests)
    samples = [sample for own in by_shard for sample in own]
    if not samples:
        raise InputError(f"{path} holds no audio: no file in its shards ends in {', '.join(CLIP_SUFFIXES)}.")
    fields = [
        name
        for name in dict.fromkeys(name for x in samples for name in x.fields)
        if name not in (keys.ignore_columns or ())
    ]
    label = _field(fields, keys.label_column, ("cls", *LABEL_COLUMNS), "label_column", path)
    if label is None:
        raise InputError(
            f"{path}: set dataset.label_column to the samples' class. They have {listing(fields) or 'only audio'}."
        )
    declaring = _field(fields, keys.split_column, SPLIT_COLUMNS, "split_column", path)
    clips = []
    for name, by_name, own in zip(
        names, splits if len(set(splits)) > 1 else [None] * len(splits), by_shard, strict=True
    ):
        for sample in own:
            by_field = declaring and split_named(sample.fields.get(declaring, ""))
            if declaring and not by_field:
                raise InputError(f"{name}: the {declaring} of {sample.key} must be train, val or test.")
            text, split = sample.fields.get(label, ""), held_out_of(by_name, by_field) or "train"
            clips.append(
                Clip(
                    sample.audio, f"{name}/{sample.key}", "" if text in NO_LABEL else text, split, digest=sample.digest
                )
            )
    example = None if label in (keys.trusted_columns or ()) else holds_several([x.label or "" for x in clips[:1000]])
    if example:
        raise InputError(
            f"{path}: {label} holds several labels, as in {example[:60]!r}. "
            f"If that is one class, set 'dataset.trusted_columns=[{label}]'."
        )
    unused = [name for name in fields if name not in (label, declaring)]
    notes = [f"Not used, of the samples' fields: {listing(unused)}."] if unused else []
    return Listing(clips, notes + describe_unused(path, shards), shards)


def _field(fields: list[str], given: str | None, usual: Sequence[str], key: str, path: Path) -> str | None:
    if given and given not in fields:
        raise InputError(f"dataset.{key}: no sample of {path} has {given}. They have {listing(fields)}.")
    return given or next((field for name in usual for field in fields if column_name(field) == name), None)


def _tables_at(path: Path) -> list[Path]:
    """Return the tables, or Kaldi's folders, that `path` is or that it holds under the names of splits."""
    if path.name == "wav.scp":
        return [path.parent]
    if not path.is_dir() or (path / "wav.scp").is_file():
        return [path]
    found = [file for folder in (path, path / "data") if folder.is_dir() for file in entries(folder)]
    tables = [x for x in found if (x / "wav.scp").is_file() or re.search(f"{TABLE_ENDING}$", x.name, re.IGNORECASE)]
    named = [table for table in tables if split_mentioned(table.name)]
    has_folders_of_splits = any(x.is_dir() and x not in tables and split_named(x.name) for x in found)
    has_class_folders = has_folders_of_splits and any(file.is_dir() for file in path.glob("[Tt]rain*/*"))
    return [] if has_class_folders else named


def _audio_below(folder: Path) -> list[Path]:
    # Among other audio, an M4A is left out if it has been converted already, or cannot be read.
    if not (files := find_files(folder, CLIP_SUFFIXES)):
        problem = f"{folder} holds no audio: no file in or below it ends in {', '.join(CLIP_SUFFIXES)}."
        raise InputError(" ".join([problem, *describe_unused(folder, [])]))
    m4as = {file for file in files if file.suffix.lower() == M4A}
    if not m4as or len(m4as) == len(files):
        return files
    converted = {file.with_suffix("") for file in files if file not in m4as}
    return [file for file in files if file not in m4as or (file.with_suffix("") not in converted and can_read(file))]


def _from_folders(root: Path) -> Listing:
    # A list names a clip's split, or else a folder or its own name does. Its class is its first other folder.
    names = [name for name in (file.relative_to(root) for file in _audio_below(root)) if name.parts[0] != NOT_A_CLASS]
    tables = [table.relative_to(root).as_posix() for table in find_files(root, (".csv", ".tsv"))]
    hint = f" To take the labels from a table, set dataset.path to it: {listing(tables, 3)}." if tables else ""
    listed, lists = splits_by_lists(root, [root / name for name in names])
    tops = _splits_of_top_folders(root, names)

    clips = []
    for name, by_list in zip(names, listed, strict=True):
        top = tops.get(name.parts[0])
        folders = name.parts[bool(top) : -1]
        inner = next(filter(None, map(split_named, [*folders[1:], name.stem])), None)
        if not folders:
            raise InputError(f"{root}: each clip must lie in a folder named for its class, unlike {name}.{hint}")
        split = held_out_of(by_list, top, inner) or "train"
        clips.append(Clip(root / name, name.as_posix(), folders[0], split))
    if len({clip.label for clip in clips}) < 2:
        raise InputError(f"{root} has fewer than two classes, which are its folders.{hint}")
    if all(re.fullmatch(r"fold\W?\d+", clip.label or "", re.IGNORECASE) for clip in clips):
        raise InputError(f"The folders in {root} are folds, not classes. Set dataset.path to the table of labels.")
    notes = [f"The labels are the folders' names.{hint}"] if tables else []
    return Listing(clips, notes + describe_unused(root, [*lists, *(clip.path for clip in clips)]))


def _splits_of_top_folders(root: Path, names: list[Path]) -> dict[str, str]:
    """Return the split of each folder right in `root` that is no class."""
    below: dict[str, set[str]] = {}
    for name in names:
        below.setdefault(name.parts[0], set()).update(name.parts[1:-1][:1])
    tops = {}
    for folder, inside in below.items():
        split = split_mentioned(folder)
        if split and (inside or split != "train" or split_named(folder)):  # A class may be called train_horn.
            tops[folder] = split
        elif inside & (below.keys() - {folder}):
            raise InputError(
                f"{root / folder} holds folders of classes, so it is no class. Name it train, val or test."
            )
    others = listing([folder for folder in below if folder not in tops])
    if "train" in tops.values() and others:
        raise InputError(f"{root} has folders for splits, but also {others}. Move those elsewhere, or use a table.")
    return tops


def _from_table(path: Path, own_split: str | None, keys: ColumnKeys, audio_path: Path | None) -> Listing:
    table = ClipTable(path, keys)
    clips = _clips_of(table, audio_path)
    columns = *table.labels(), table.flags("isquery"), table.flags("isgallery"), table.splits(own_split)
    for k, (label, category, is_query, is_gallery, split) in enumerate(zip(*columns, strict=True)):
        clips[k] = clips[k]._replace(
            label=label, category=category, is_query=is_query, is_gallery=is_gallery, split=split
        )
    if table.find(["sequence"]) is not None:
        raise InputError(
            f"{path} has a column `sequence`, which asks that a query not retrieve clips of its own recording. "
            "fastexp's scores would count those. To accept that, set 'dataset.ignore_columns=[sequence]'."
        )
    return Listing(clips, table.notes())


def _clips_of(table: ClipTable, audio_path: Path | None) -> list[Clip]:
    paths = _located(table.paths, table.column(table.find(["fold"]), peek=True), table.path, audio_path)
    rows = zip(paths, table.paths, table.lines, table.spans(), strict=True)
    clips = [Clip(path, name, None, line=line, span=span) for path, name, line, span in rows]
    if table.bytes_place is None:
        return clips
    return [
        clip._replace(name=clip.name or f"{table.path.name}#{k}", embedded=Embedded(table.table, table.bytes_place, k))
        for k, clip in enumerate(clips, 1)
    ]


def _located(names: Sequence[str], folds: Sequence[str], table: Path, audio_path: Path | None) -> list[Path]:
    """Find the files in the first likely folder that holds any of the first, such as ESC-50's ../audio."""
    if audio_path is not None and not audio_path.is_dir():
        raise InputError(f"The audio_path {audio_path} is not a folder.")
    here = table.absolute().parent
    roots = [here, here / "audio", here.parent / "audio", here.parent, here.parent.parent]
    forms = [
        (root, below, suffix)
        for suffix in ("", ".wav", ".flac")
        for root in ([audio_path] if audio_path else roots)
        for below in (False, True)
    ]

    def locate(form: tuple[Path, bool, str], name: str, fold: str) -> Path:
        root, has_folds, suffix = form
        folder = root / f"fold{fold}" if has_folds else root
        path = folder / f"{Path(name).expanduser() if name[:2] == '~/' else name}{suffix}"
        return folder / (name.replace("\\", "/") + suffix) if "\\" in name and not path.is_file() else path

    probed = list(zip(names[:PROBED_ROWS], folds, strict=False))
    form = next((form for form in forms if any(locate(form, *row).is_file() for row in probed)), forms[0])
    return [locate(form, *row) for row in zip(names, folds, strict=True)]


def _from_kaldi(folder: Path, own_split: str | None, audio_path: Path | None) -> Listing:
    speakers, clips = _kaldis_pairs(folder / "utt2spk"), _kaldis_clips(folder, audio_path)
    absent = sorted(speakers.keys() - {clip.utterance for clip in clips})
    if absent:
        raise InputError(f"{folder / 'utt2spk'} has utterances without audio: {listing(absent, 3)}.")
    return Listing(
        [clip._replace(label=speakers.get(clip.utterance, ""), split=own_split or "train") for clip in clips]
    )


def _kaldis_clips(folder: Path, audio_path: Path | None) -> list[Clip]:
    scp, segments = folder / "wav.scp", folder / "segments"
    names = _kaldis_pairs(scp)
    for key, name in names.items():
        if name.endswith("|") or re.search(r"\.ark:\d+$", name):
            raise InputError(
                f"{scp}: {key} is a command or part of an archive, which is never run or read. Give a path."
            )
    paths = _located(list(names.values()), [""] * len(names), scp, audio_path)
    clips = {key: Clip(path, name, None, utterance=key) for (key, name), path in zip(names.items(), paths, strict=True)}
    if not segments.is_file():
        return list(clips.values())
    parts = []
    for key, rest in _kaldis_pairs(segments).items():
        recording, *times = rest.split()
        start, end = (
            map(float, times) if len(times) == 2 and all(map(NUMBER.fullmatch, times)) and "," not in rest else (-1, 0)
        )
        if recording not in clips or start < 0 or (end <= start and end != -1):
            raise InputError(f"{segments}: {key} must have a recording of wav.scp, a start and an end, not {rest!r}.")
        parts.append(clips[recording]._replace(utterance=key, span=Span(start, None if end == -1 else end)))
    return parts


def _kaldis_pairs(path: Path) -> dict[str, str]:
    """Read a file whose lines are a key and its value."""
    if not path.is_file():
        raise InputError(f"{path.parent} has a wav.scp, but no {path.name}.")
    pairs = {}
    for number, line in enumerate(read_lines(path), 1):
        key, *value = line.split(None, 1) or [""]
        if line and (not value or key in pairs):
            raise InputError(f"{path}, line {number}: each line must have a key of its own, and then a value.")
        pairs.update({key: value[0]} if line else {})
    return pairs
