"""Finding the recordings, their labels and their splits, in DCASE's folders or in a plain one."""

import re
from collections import Counter, defaultdict
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from fastexp.datasets.audio import SUFFIXES
from fastexp.datasets.files import describe_unused, find_files
from fastexp.datasets.seld.settings import STEREO_YEAR, USUAL_YEAR, YEARS, Folds
from fastexp.datasets.splits import SPLITS, held_out, held_out_of, split_mentioned, splits_by_lists
from fastexp.features.extractor import AudioFormat
from fastexp.formats.tables import refuse_other_formats
from fastexp.formats.text import COMPRESSED_ENDINGS
from fastexp.metrics.seld.events import DCASE_NAME, STEREO
from fastexp.support.errors import InputError, listing

HDF5_SUFFIXES = (".h5", ".hdf5")
FORMAT_FOLDER = re.compile(r"(foa|mic|stereo)(?:_(dev|eval))?", re.IGNORECASE)
SHORTEST_ROW = len("0,0,0,0")
CUT_FROM_SOURCE = re.compile(r"_deg\d+_start\d+$")
"""How DCASE 2025 names the clips of a recording, which may overlap."""


class Recording(NamedTuple):
    path: Path
    labels: Path
    split: str


class Recordings(NamedTuple):
    recordings: list[Recording]
    """In the order of the splits."""
    year: int | None
    notes: list[str]


def find_sound(root: Path, audio_format: AudioFormat) -> list[Path]:
    """List the audio files in `audio_format` below `root` or, if there is no audio, the HDF5 feature files."""
    refuse_other_formats(root)
    if root.is_file():
        found = [root]
    elif not (found := find_files(root, SUFFIXES) or find_files(root, HDF5_SUFFIXES)):
        problem = f"{root} holds no recordings: no file ends in {', '.join((*SUFFIXES, *HDF5_SUFFIXES))}."
        raise InputError(" ".join([problem, *describe_unused(root, [])]))
    found = [path for path in found if not path.stem.endswith("_feature_scaler")]
    if not (fitting := [path for path in found if _format_of(root, path) in (None, audio_format)]):
        other = _format_of(root, found[0])
        key = f"year={STEREO_YEAR}" if other == "stereo" else f"audio_format={other}"
        raise InputError(
            f"By its folder names, {root} holds only {other} recordings, but the features are for {audio_format}. "
            f"To use them, set dataset.{key}{' and another year' if audio_format == 'stereo' else ''}."
        )
    return fitting


def is_stereo_set(root: Path) -> bool:
    """Return whether this is DCASE 2025's stereo_dev, a folder in it, or a folder with that and no other format."""
    names = [root.name, root.parent.name, *(path.name for path in root.glob("*_dev"))]
    formats = {named[1].lower() for name in names if (named := FORMAT_FOLDER.fullmatch(name)) and named[2]}
    return formats == {"stereo"}


def find_recordings(
    root: Path,
    labels_root: Path | None,
    audio_format: AudioFormat,
    year: int | None,
    folds: Folds | None,
    limit: int | None,
) -> Recordings:
    refuse_other_formats(root)
    if not root.is_dir():
        raise InputError(f"dataset.path must be a folder of recordings and their CSV files, but {root} is a file.")
    paths = sound = find_sound(root, audio_format)
    notes = []
    development = [path for path in paths if not any(part.lower().endswith("_eval") for part in _below(root, path))]
    if development:
        if len(development) < len(paths):
            notes.append(f"The {len(paths) - len(development):,} recordings of the evaluation set are not used.")
        paths = development
    labels = _find_labels(paths, labels_root := labels_root or _usual_labels_root(root))
    listed, lists = splits_by_lists(root, paths, set(labels))
    for folder in [root] if labels_root.is_relative_to(root) else [root, labels_root]:
        notes += describe_unused(folder, [*sound, *labels, *lists])

    named = [
        split_mentioned("/".join(x for x in _below(root, path) if not FORMAT_FOLDER.fullmatch(x))) for path in paths
    ]
    numbers = [int(match[1]) if match else None for match in (DCASE_NAME.match(path.stem) for path in paths)]
    if all(number is None for number in numbers):
        if folds:
            raise InputError("Folds are set, but no recording's name starts with one, as fold3_room21_mix001 does.")
        named = named if len(set(named)) > 1 else [split_mentioned(path.stem) for path in paths]
        named = named if len(set(named)) > 1 else [None] * len(paths)  # A name that all share sets none apart.
        named = list(map(held_out_of, named, listed))
        if "train" in named and None in named:
            loose = listing(
                [str(path.relative_to(root)) for path, split in zip(paths, named, strict=True) if not split]
            )
            raise InputError(
                f"{root} has recordings that are named for a split, but also {loose}. Move those into one."
            )
        splits = [split or "train" for split in named]
    elif None in numbers:
        odd = listing([path.name for path, number in zip(paths, numbers, strict=True) if number is None])
        raise InputError(f"Most names here start with a fold, as fold3_room21_mix001 does, but not {odd}.")
    else:
        year = year or _tell_year(paths, numbers)
        split_of = _split_of_folds(YEARS[year].folds, folds or {}, set(numbers))
        splits = [split_of.get(number or 0, "") for number in numbers]
        if not folds:  # Folders and lists of held-out recordings overrule the year.
            named = list(map(held_out_of, named if len(set(named)) > 1 else [None] * len(paths), listed))
            splits = [x if x in ("val", "test") else split for x, split in zip(named, splits, strict=True)]
        if unused := sorted({str(number) for number, split in zip(numbers, splits, strict=True) if not split}):
            notes.append(
                f"Fold(s) {listing(unused)} are in no split, so {splits.count(''):,} recording(s) are not used."
            )

    by_split = {s: [Recording(*row) for row in zip(paths, labels, splits, strict=True) if row[2] == s] for s in SPLITS}
    if not by_split["train"]:
        cure = "Those go in a folder `train`, or in none." if None in numbers else "Set dataset.train_folds."
        raise InputError(f"None of the {len(paths):,} recordings in {root} is for training. {cure}")
    if not by_split["val"]:
        by_split["train"], by_split["val"], note = _hold_out(by_split["train"], stereo=audio_format == "stereo")
        notes.append(note)
    return Recordings([recording for split in SPLITS for recording in by_split[split][:limit]], year, notes)


def _split_of_folds(usual: Folds, given: Folds, present: set[int | None]) -> dict[int, str]:
    """Map each fold to its split. An unset split takes the year's folds, minus those given to another split."""
    for split, folds in given.items():
        if absent := [fold for fold in folds if fold not in present]:
            raise InputError(f"dataset.{split}_folds has fold {absent[0]}, but no recording is of that fold.")
    kept = {split: folds for split, folds in usual.items() if split not in given}
    return {fold: split for split, folds in (*kept.items(), *given.items()) for fold in folds}


def _below(root: Path, path: Path) -> tuple[str, ...]:
    return path.relative_to(root).parts[:-1]


def _format_of(root: Path, path: Path) -> str | None:
    """Return the format in the name of the nearest folder such as foa_dev, searching up to the root's parent."""
    depth = max(len(path.relative_to(root).parts) + 1, 2)
    matches = (FORMAT_FOLDER.fullmatch(folder.name) for folder in path.absolute().parents[:depth])
    # A folder called plainly "stereo" says too little, since it may hold anything.
    return next((match[1].lower() for match in matches if match and match[0].lower() != "stereo"), None)


def _usual_labels_root(root: Path) -> Path:
    """Return the metadata_dev beside DCASE's foa_dev, mic_dev or stereo_dev, or else the root itself."""
    for folder in (root, root.parent):
        named = FORMAT_FOLDER.fullmatch(folder.name)
        if named and (beside := folder.with_name(f"metadata{folder.name[named.end(1) :]}")).is_dir():
            return beside
    return root


def _find_labels(paths: list[Path], root: Path) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"dataset.labels_path is not a folder: {root}")
    by_stem = defaultdict(list)
    for file in find_files(root, tuple(f".csv{ending}" for ending in ("", *COMPRESSED_ENDINGS))):
        by_stem[file.name.lower().rpartition(".csv")[0]].append(file)
    if missing := [path.name for path in paths if path.stem.lower() not in by_stem]:
        stems = {path.stem.lower() for path in paths}
        strays = [files[0].name for stem, files in by_stem.items() if stem not in stems]
        hint = "For a silent recording, make an empty one." if by_stem else "Set dataset.labels_path to their folder."
        if strays:
            hint = f"A label file has its recording's name, and these match none: {listing(strays)}."
        raise InputError(
            f"{len(missing):,} recording(s) have no label file (CSV) below {root}: {listing(missing)}. {hint}"
        )

    labels = [_nearest(path, by_stem[path.stem.lower()]) for path in paths]
    if shared := [file for file, n_users in Counter(labels).items() if n_users > 1]:
        users = [str(path) for path, file in zip(paths, labels, strict=True) if file == shared[0]]
        raise InputError(f"{shared[0]} would label several recordings: {listing(users)}. Keep one of them.")
    return labels


def _nearest(path: Path, candidates: list[Path]) -> Path:
    """Pick, among label files of the same name, the one whose folder names best match the recording's."""
    likeness = [(file.parent == path.parent, len({*file.parent.parts} & {*path.parent.parts})) for file in candidates]
    if likeness.count(max(likeness)) > 1:
        raise InputError(
            f"{path} has several label files: {listing(list(map(str, candidates)))}. Set dataset.labels_path."
        )
    return candidates[likeness.index(max(likeness))]


def _tell_year(paths: list[Path], folds: list[int | None]) -> int:
    """Infer the DCASE year from the file names. 2022 has the same layout as 2023, and is reported as that."""
    if all(re.search(r"_ov\d$", path.stem) for path in paths):
        return 2020
    trains_on_4 = any(fold == 4 and path.parent.name == "dev-train" for path, fold in zip(paths, folds, strict=True))
    return 2021 if trains_on_4 or {5, 6} & set(folds) else USUAL_YEAR


def _hold_out(train: list[Recording], *, stereo: bool) -> tuple[list[Recording], list[Recording], str]:
    """Hold out whole source recordings."""
    sources = [CUT_FROM_SOURCE.sub("", recording.path.stem) if stereo else k for k, recording in enumerate(train)]
    if len(set(sources)) == 1:
        raise InputError(
            f"{train[0].path} is the only recording to train on, so none can be held out to validate. "
            "Add another, or cut it into files in the folders train and val."
        )
    # A recording with no events would leave the error rate undefined.
    least_bytes = SHORTEST_ROW + stereo * len(",".join(STEREO))
    has_events = (recording.labels.stat().st_size >= least_bytes for recording in train)
    eventful = list(dict.fromkeys(compress(sources, has_events))) or sources[:1]
    chosen = {eventful[k] for k in held_out(len(eventful))}
    kept = [recording for source, recording in zip(sources, train, strict=True) if source not in chosen]
    held = [
        recording._replace(split="val") for source, recording in zip(sources, train, strict=True) if source in chosen
    ]
    note = f"There is no validation split, so {len(held):,} of the {len(train):,} training recordings are held out"
    whole = f": all the clips of {len(chosen):,} source recording(s)" if len(held) > len(chosen) else ""
    return kept, held, f"{note}{whole}."
