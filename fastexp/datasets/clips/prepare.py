"""Filling a store with the clips' features."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median

import numpy as np

from fastexp.datasets.clips.extraction import ClipFeatures, Extraction, Waveform
from fastexp.datasets.clips.listing import Clip
from fastexp.datasets.splits import SPLITS, held_out
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import InputError, listing
from fastexp.support.spelling import respell

TOUCHING = 1e-6
"""Spans that overlap by less only touch, but for rounding."""
MANY_CLASSES, SMALL_CLASS = 20, 10
"""With many small classes, whole classes are held out, since two clips of each would be too much of the data."""


def assign_splits(clips: list[Clip], limit: int | None) -> tuple[list[Clip], list[str]]:
    """Hold out a validation split if there is none, and apply `limit`. Returns the clips and warnings for the user."""
    labels = _one_spelling({clip.label for clip in clips if clip.label})
    clips = [
        clip if labels.get(clip.label, clip.label) == clip.label else clip._replace(label=labels[clip.label])
        for clip in clips
    ]
    notes = _repeats(clips)
    if not any(clip.split == "val" for clip in clips):
        files, how = _hold_out([clip for clip in clips if clip.split == "train" and clip.label])
        clips = [
            x._replace(split="val", is_held_out=True) if x.split == "train" and x.file in files else x for x in clips
        ]
        n_held_out = sum(clip.is_held_out for clip in clips)
        notes.append(f"There is no validation split, so {n_held_out:,} training clips are held out: {how}.")
    return (clips if limit is None else _limited(clips, limit)), notes


def without_copies(clips: list[Clip], digests: Mapping[Path, str], notes: list[str], *, skip: bool) -> list[Clip]:
    """Refuse audio that is in two splits. With `skip`, or if our hold-out has parted them, keep the held-out copy."""
    of_file = defaultdict(list)
    for k, clip in enumerate(clips):
        of_file[digests.get(clip.path, k)].append(k)
    left_out = set()
    for numbers in of_file.values():
        furthest: dict[str, int] = {}  # Of each split, the clip that ends last so far.
        for k in sorted(numbers, key=lambda k: clips[k].span.start):
            for other in furthest.values():
                if clips[other].split != clips[k].split and clips[k].span.start < _end(clips[other]) - TOUCHING:
                    first, second = sorted((k, other), key=lambda k: SPLITS.index(clips[k].split))
                    if not skip and not (clips[first].split == "train" and clips[second].is_held_out):
                        raise InputError(
                            f"{_shown(clips[first])} and {_shown(clips[second])} are the same audio, in two splits. "
                            "Remove one, or set dataset.skip_bad_clips=true to leave out the first."
                        )
                    left_out.add(first)
            furthest[clips[k].split] = max(k, furthest.get(clips[k].split, k), key=lambda k: _end(clips[k]))
    kept = [clip for k, clip in enumerate(clips) if k not in left_out]
    if not left_out:
        return kept
    notes.append(f"Left out, as copies of held-out audio: {listing([clips[k].name for k in sorted(left_out)])}.")
    return without_copies(kept, digests, notes, skip=skip)  # A clip that ends last hides the others.


def fill_store(store: StoreWriter, extraction: Extraction, features: ClipFeatures, dtype: str) -> dict[str, int]:
    arrays = {
        split: store.array(f"{split}/features", dtype, (features.n_mels,), (f"{split}_frame", "mel"))
        for split in SPLITS
    }
    kept: dict[str, list[tuple[Clip, int]]] = {split: [] for split in SPLITS}
    sums, squares = np.zeros((2, features.n_mels))
    for clip, values in extraction:
        arrays[clip.split].append(values)
        kept[clip.split].append((clip, len(values)))
        if clip.split == "train":
            sums += values.sum(0, np.float64)
            squares += np.square(values, dtype=np.float64).sum(0)

    if len({clip.label for clip, _ in kept["train"]}) < 2 or not kept["val"]:
        sizes = ", ".join(f"{len(clips):,} {split}" for split, clips in kept.items())
        message = f"Too few clips ({sizes}): training needs two classes, and validation at least one clip."
        raise InputError(" ".join([message, *extraction.notes]))
    classes = sorted({clip.label or "" for clips in kept.values() for clip, _ in clips})
    numbers = {label: number for number, label in enumerate(classes)}
    for split, clips in kept.items():
        rows = [(n_frames, numbers[clip.label or ""], clip.is_query, clip.is_gallery) for clip, n_frames in clips]
        store.put(f"{split}/clips", np.array(rows, np.int32).reshape(-1, 4), (f"{split}_clip", "clip_field"))

    mean = sums / len(arrays["train"])
    spread = float(np.sqrt((squares / len(arrays["train"]) - mean**2).mean().clip(0)))
    if isinstance(features, Waveform):  # A pretrained encoder has its own normalisation.
        mean, spread = np.zeros(1), 1.0
    store.info = {"classes": classes, "features": features.settings, "mean": mean.tolist(), "std": max(spread, 1.0)}
    if any(clip.category for clip, _ in kept["train"]):  # Not in the fingerprint: they only steer a sampler.
        store.origin["categories"] = sorted({(numbers[clip.label or ""], clip.category) for clip, _ in kept["train"]})
    store.notes += extraction.notes
    store.facts.append(f"{len(classes):,} classes: {listing(classes)}")
    if others := sorted(extraction.rates - {features.sample_rate}):
        store.facts.append(f"Clips at {listing(list(map(str, others)))} Hz were resampled to {features.sample_rate} Hz")
    return {split: len(clips) for split, clips in kept.items() if clips}


def _hold_out(clips: list[Clip]) -> tuple[set[object], str]:
    """Return whole files to validate on, and how they were chosen."""
    by_label = defaultdict(list)
    for clip in clips:
        by_label[clip.label].append(clip.file)
    classes = [list(dict.fromkeys(files)) for files in by_label.values()]
    files = list(dict.fromkeys(clip.file for clip in clips))
    if len(files) < sum(map(len, classes)):
        if len(files) == 1:
            raise InputError(
                f"All training clips are parts of {clips[0].name}, so none can validate. Add a column `split`."
            )
        return {files[k] for k in held_out(len(files))}, "those of a tenth of the files"
    sizes = list(map(len, by_label.values()))
    large = [(own, n) for own, n in zip(classes, sizes, strict=True) if n >= 4 and len(own) > 1]  # Two clips each side.
    are_many_and_small = len(classes) >= MANY_CLASSES and median(sizes) < SMALL_CLASS
    if are_many_and_small or (len(large) < 2 and len(classes) >= 4):
        held = {file for chosen in held_out(len(classes), at_least=2) for file in classes[chosen]}
        return held, "whole classes, as those are small"
    held = {own[chosen] for own, n in large for chosen in held_out(len(own), at_least=2 if len(own) >= 4 else 1)}
    return held, "a tenth of each class's files"


def _limited(clips: list[Clip], limit: int) -> list[Clip]:
    """Keep `limit` clips per split, two from each class in turn, since a sorted list starts with a single class."""
    seen: Counter[tuple[str, str | None]] = Counter()
    turns = defaultdict(list)
    for k, clip in enumerate(clips):
        turns[clip.split].append((seen[clip.split, clip.label] // 2, k))
        seen[clip.split, clip.label] += 1
    return [clips[k] for k in sorted(k for split in turns.values() for _, k in sorted(split)[:limit])]


def _one_spelling(labels: set[str]) -> dict[str | None, str]:
    """Return each label's plain spelling. Refuse labels that may or may not be one class, such as Dog and dog."""
    try:
        plain: dict[str | None, str] = {label: respell(label) for label in labels}
    except InputError as error:
        raise InputError(f"The column of labels {error}") from None
    spellings = defaultdict(list)
    for label in sorted(set(plain.values())):
        is_number = re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", label)
        spellings[float(label) if is_number else label.casefold()].append(label)
    alike = [" and ".join(group) for group in spellings.values() if len(group) > 1]
    if alike:
        raise InputError(
            f"These labels differ only in spelling: {listing(alike)}. Spell each class one way, or if they are "
            "different classes, rename one."
        )
    return plain


def _repeats(clips: list[Clip]) -> list[str]:
    counts = Counter((clip.file, clip.span) for clip in clips if clip.name)
    repeated = list(dict.fromkeys(clip.name for clip in clips if counts[clip.file, clip.span] > 1))
    if not repeated:
        return []
    return [f"{len(repeated):,} clip(s) are listed more than once, which flatters the scores: {listing(repeated)}."]


def _end(clip: Clip) -> float:
    return math.inf if clip.span.end is None else clip.span.end


def _shown(clip: Clip) -> str:
    return f"{clip.name} ({f'line {clip.line}, ' if clip.line else ''}{'train' if clip.is_held_out else clip.split})"
