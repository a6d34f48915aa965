"""Filling a store with the clips' features."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from statistics import median

import numpy as np

from fastexp.datasets.clips.extraction import Extraction
from fastexp.datasets.clips.listing import Clip
from fastexp.datasets.splits import SPLITS, held_out
from fastexp.features import LogMel
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import InputError, listing

MANY_CLASSES, SMALL_CLASS = 20, 10
"""With many small classes, whole classes are held out, since two clips of each would be too much of the data."""


def assign_splits(clips: list[Clip], limit: int | None) -> tuple[list[Clip], list[str]]:
    """Hold out a validation split if there is none, and apply `limit`. Returns the clips and warnings for the user."""
    notes = _look_alikes(clip.label for clip in clips if clip.label) + _leaks(clips)
    if not any(clip.split == "val" for clip in clips):
        chosen, how = _hold_out(clips)
        clips = [clip._replace(split="val") if k in chosen else clip for k, clip in enumerate(clips)]
        notes.append(f"There is no validation split, so {len(chosen):,} training clips are held out: {how}.")
    return (clips if limit is None else _limited(clips, limit)), notes


def fill_store(store: StoreWriter, extraction: Extraction, features: LogMel, dtype: str) -> dict[str, int]:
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
    store.info = {"classes": classes, "features": features.settings, "mean": mean.tolist(), "std": max(spread, 1.0)}
    if any(clip.category for clip, _ in kept["train"]):  # Not in the fingerprint: they only steer a sampler.
        store.origin["categories"] = sorted({(numbers[clip.label or ""], clip.category) for clip, _ in kept["train"]})
    store.notes += extraction.notes
    store.facts.append(f"{len(classes):,} classes: {listing(classes)}")
    if others := sorted(extraction.rates - {features.sample_rate}):
        store.facts.append(f"Clips at {listing(list(map(str, others)))} Hz were resampled to {features.sample_rate} Hz")
    return {split: len(clips) for split, clips in kept.items() if clips}


def _hold_out(clips: list[Clip]) -> tuple[set[int], str]:
    by_label = defaultdict(list)
    for k, clip in enumerate(clips):
        if clip.split == "train" and clip.label:
            by_label[clip.label].append(k)
    classes = list(by_label.values())
    large = [members for members in classes if len(members) >= 4]  # Two to validate, and two to train.
    are_many_and_small = len(classes) >= MANY_CLASSES and median(map(len, classes)) < SMALL_CLASS
    if are_many_and_small or (len(large) < 2 and len(classes) >= 4):
        held = {k for chosen in held_out(len(classes), at_least=2) for k in classes[chosen]}
        return held, "whole classes, as those are small"
    held = {members[chosen] for members in large for chosen in held_out(len(members), at_least=2)}
    return held, "a tenth of each class"


def _limited(clips: list[Clip], limit: int) -> list[Clip]:
    """Keep `limit` clips per split, two from each class in turn, since a sorted list starts with a single class."""
    seen: Counter[tuple[str, str | None]] = Counter()
    turns = defaultdict(list)
    for k, clip in enumerate(clips):
        turns[clip.split].append((seen[clip.split, clip.label] // 2, k))
        seen[clip.split, clip.label] += 1
    return [clips[k] for k in sorted(k for split in turns.values() for _, k in sorted(split)[:limit])]


def _look_alikes(labels: Iterable[str]) -> list[str]:
    spellings = defaultdict(set)
    for label in set(labels):
        key: str | float = label.casefold()
        with suppress(ValueError):
            key = float(label) if len(label) < 16 else key
        spellings[key].add(label)
    alike = sorted(" and ".join(sorted(group)) for group in spellings.values() if len(group) > 1)
    if not alike:
        return []
    return [f"These labels differ only in spelling, and are taken as different classes: {listing(alike)}."]


def _leaks(clips: list[Clip]) -> list[str]:
    counts = Counter((clip.path, clip.span) for clip in clips if clip.name)
    repeated = list(dict.fromkeys(clip.name for clip in clips if counts[clip.path, clip.span] > 1))
    if not repeated:
        return []
    return [f"{len(repeated):,} clip(s) are listed more than once, which flatters the scores: {listing(repeated)}."]
