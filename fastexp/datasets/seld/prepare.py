"""Filling a store with the recordings' features, their events, and the scaler."""

import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.parallel import Workers, map_with_progress
from fastexp.datasets.seld.recordings import Recording
from fastexp.datasets.seld.settings import DISTANCE_YEAR
from fastexp.datasets.seld.sources import frames_per_label, measure, read_features
from fastexp.datasets.seld.targets import event_table
from fastexp.features.extractor import Floats, SpatialExtractor
from fastexp.metrics.seld.events import FRAMES_PER_S, Events, read_events
from fastexp.storage.pieces import Made, Pieces
from fastexp.storage.shards import SHARD_FRAMES, Shard, ShardFormat, shard_path, write_shards
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import InputError, itemised, listing

# Extracting features from many recordings in parallel. A killed job loses only the recordings in progress.


class ExtractedRecording(NamedTuple):
    """One recording's shards, in a folder of their own."""

    folder: Path
    shards: list[Shard]
    n_frames: int
    moments: NDArray[np.float64]
    """(2, channels, columns): the sums of the features, and of their squares."""
    earlier_s: float
    """The seconds that an earlier job spent extracting it, or 0 if this job did."""

    def link_into(self, array_folder: Path, first_shard: int) -> None:
        for k in range(len(self.shards)):
            source, destination = shard_path(self.folder, k), shard_path(array_folder, first_shard + k)
            try:
                os.link(source, destination)
            except OSError:  # Not every file system has hard links.
                shutil.copyfile(source, destination)


class RecordingExtraction:
    """Extracts into `kept`, which must be specific to this extractor and layout, and locked by the caller."""

    def __init__(self, kept: Pieces, extractor: SpatialExtractor, layout: ShardFormat) -> None:
        self._kept, self._extractor, self._layout = kept, extractor, layout
        self._stopped = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kept, self._extractor, self._layout)

    def pieces(self, paths: Mapping[str, Path], workers: Workers) -> Iterator[tuple[str, ExtractedRecording]]:
        """Extract each recording of a {digest: path} mapping, and yield (digest, piece) in the same order."""
        pieces = map_with_progress("Extracting features", self._piece, [*paths.items()], workers, self._stopped)
        return zip(paths, pieces, strict=True)

    def _piece(self, item: tuple[str, Path]) -> ExtractedRecording:
        digest, path = item
        folder, facts, earlier_s = self._kept.get(digest, partial(self._write, path))
        return ExtractedRecording(folder, facts["shards"], facts["n_frames"], np.array(facts["moments"]), earlier_s)

    def _write(self, path: Path, folder: Path) -> Made:
        folder.mkdir()
        lengths = []
        moments = np.zeros((2, self._layout.n_channels, self._layout.n_columns))

        def measured() -> Iterator[Floats]:
            for block in read_features(path, self._extractor, folder):
                if self._stopped.is_set():
                    raise CancelledError
                scaled = block[: self._extractor.n_scaled_channels].astype(np.float64)
                moments[:, : len(scaled)] += scaled.sum(1), np.einsum("ctk,ctk->ck", scaled, scaled)
                lengths.append(block.shape[1])
                yield block

        shards = write_shards(folder, measured(), self._layout)
        digests = {shard_path(folder, k): digest for k, (_, digest) in enumerate(shards)}
        return Made({"shards": shards, "n_frames": sum(lengths), "moments": moments.tolist()}, digests)


CONSTANT_BELOW = 1e-4
"""A column with a smaller standard deviation is not scaled, since that would only magnify rounding errors."""


@dataclass
class Preparation:
    store: StoreWriter
    recordings: Sequence[Recording]
    extractor: SpatialExtractor

    def write_events(self, n_classes: int | None, keys: Mapping[str, Any]) -> list[tuple[int, int, int]]:
        """Validate all files before the slow extraction. Returns each one's label frames, first row and end row.

        Without `n_classes`, the labels say how many there are. `keys` are the dataset's settings.
        """
        year = keys["year"]
        marks = self.store.array("events", np.int32, (6,), ("event", "event_field"))
        directions = self.store.array("directions", np.float64, (3,), ("event", "axis"))
        distances = self.store.array("distances", np.float64, (), ("event",)) if (year or 0) >= DISTANCE_YEAR else None
        is_stereo = self.extractor.audio_format == "stereo"
        spans, faults, rates, trained, labelled = [], [], dict[Path, int | None](), set[int](), set[int]()
        remarks: list[str] = []
        n_late = n_crowded = n_with_distances = 0
        for recording in self.recordings:
            try:
                n_labels, rate = measure(recording.path, self.extractor)
                events = read_events(
                    recording.labels,
                    n_classes,
                    keys["coordinates"],
                    "dataset.",
                    stereo=is_stereo,
                    distance_unit=keys["distance_unit"],
                    checks_distances=distances is not None,
                    note=remarks.append,
                )
                if distances is not None:
                    _check_distances(recording, events)
                _check_length(recording, events.frames.max(initial=0), n_labels)
            except InputError as error:
                faults.append(str(error))
                continue
            n_late += (events.frames >= n_labels).sum()
            events = events.take(events.frames < n_labels)
            table = event_table(events)
            n_crowded += (table[:, 3] < 0).sum()
            spans.append((n_labels, len(marks), len(marks) + len(table)))
            marks.append(table)
            directions.append(events.directions)
            if distances is not None:
                distances.append(events.distances)
            n_with_distances += bool((events.distances > 0).any())
            rates[recording.path] = rate
            labelled.update(events.classes.tolist())
            trained.update(events.classes.tolist() if recording.split == "train" else [])
        _refuse(list(dict.fromkeys(faults)))

        if n_classes is None and not labelled:
            raise InputError("No label file holds an event, so the classes are not known.")
        classes = range(n_classes) if n_classes else sorted(labelled)
        self.store.info["n_classes"] = classes[-1] + 1
        if len(classes) <= classes[-1]:
            self.store.info["labelled_classes"] = classes

        ours, absent = self.extractor.sample_rate, [str(c) for c in classes if c not in trained]
        for rate, n in Counter(rates.values()).items():
            if rate not in (ours, None):
                self.store.notes.append(f"{n:,} recording(s) were resampled from {rate} to {ours} Hz.")
        notes = {
            f"{n_late:,} label row(s) lie just past the end of their recording, and are left out.": n_late,
            f"{n_crowded:,} label row(s) are a fourth source of one class, which is scored but not trained.": n_crowded,
            f"Of the {len(classes)} classes, no training label has {listing(absent, 14)}. "
            "The macro scores count each absent class as the worst; those under present/ do not.": absent,
            f"{n_with_distances:,} label file(s) have distances, which are not used. "
            f"dataset.year={DISTANCE_YEAR} would train on them and score them.": n_with_distances and year is None,
        }
        notes[listing(list(dict.fromkeys(remarks)), 3)] = remarks
        self.store.notes += [note for note, applies in notes.items() if applies]
        return spans

    def write_features(
        self, digests: Sequence[str], layout: ShardFormat, pieces_folder: Path, workers: Workers
    ) -> list[tuple[int, int]]:
        """Write the features, and return each recording's first frame in the array, and its number of frames."""
        (array_folder := self.store.folder / "features").mkdir()
        paths = {digest: recording.path for digest, recording in zip(digests, self.recordings, strict=True)}
        n_trainings = Counter(
            d for d, recording in zip(digests, self.recordings, strict=True) if recording.split == "train"
        )
        shards: list[Shard] = []
        places, kept, moments = {}, [], np.zeros((2, layout.n_channels, layout.n_columns))
        pieces = Pieces(pieces_folder, n_at_once=workers if isinstance(workers, int) else 1)
        with pieces.locked():
            for digest, piece in RecordingExtraction(pieces, self.extractor, layout).pieces(paths, workers):
                places[digest] = len(shards) * SHARD_FRAMES, piece.n_frames
                piece.link_into(array_folder, len(shards))
                shards += piece.shards
                moments += n_trainings[digest] * piece.moments
                kept += [piece.earlier_s] if piece.earlier_s else []
            self.store.adopt_shards("features", layout, shards)
            for digest in paths:
                pieces.delete(digest)

        self.store.earlier_s += sum(kept)
        if kept:
            self.store.facts.append(
                f"The features of {len(kept):,} recording(s) were kept from an unfinished extraction"
            )
        self._write_scaler(moments / sum(n * places[digest][1] for digest, n in n_trainings.items()))
        return [places[digest] for digest in digests]

    def _write_scaler(self, means: np.ndarray) -> None:
        mean, square = means[:, : self.extractor.n_scaled_channels]
        std = np.sqrt((square - mean**2).clip(0))
        self.store.put("mean", mean.astype(np.float32), ("scaled_channel", "column"))
        self.store.put("std", np.where(std < CONSTANT_BELOW, 1, std).astype(np.float32), ("scaled_channel", "column"))
        self.store.info |= {"features": self.extractor.settings, "frames_per_label": frames_per_label(self.extractor)}


def _check_length(recording: Recording, last_frame: int, n_labels: int) -> None:
    if last_frame >= n_labels + FRAMES_PER_S:
        raise InputError(
            f"{recording.labels} has events up to frame {last_frame:,}, but {recording.path.name} ends after "
            f"{n_labels:,} frames of 100 ms. Is the recording cut short, or are the frames of another length?"
        )


def _check_distances(recording: Recording, events: Events) -> None:
    distances = events.distances
    if np.isnan(distances).any():
        raise InputError(f"{recording.labels} has no distances. Without them, set dataset.year=2023.")
    if recording.split != "train" and not distances.all():
        raise InputError(
            f"{recording.labels}: a distance in frame {events.frames[distances.argmin()]} is 0, so the relative error "
            "of a prediction cannot be scored."
        )


def _refuse(faults: list[str]) -> None:
    if len(faults) == 1:
        raise InputError(faults[0])
    if faults:
        raise InputError(f"{len(faults):,} recordings cannot be used:{itemised(faults)}")
