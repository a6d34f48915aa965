"""Batches of windows from a store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.datasets.base_split import BaseSplit, collated_whole
from fastexp.datasets.seld import augment
from fastexp.datasets.seld.readers import DirectReader, InMemoryReader
from fastexp.datasets.seld.sampling import Sampling
from fastexp.datasets.seld.targets import CLASS, FRAME, SOURCE, write_targets
from fastexp.datasets.windows import new_frames, window_starts
from fastexp.features.stft import Floats
from fastexp.metrics.seld.events import CARTESIAN, Events
from fastexp.protocols import Side
from fastexp.storage.store import Store

FIRST_FRAME, N_FRAMES, N_LABELS, FIRST_EVENT, END_EVENT = range(5)
"""The columns of the store's array `clips`."""
SILENT = -1


class Tile(NamedTuple):
    """Where an evaluation window lies in its recording, and the labels that it is scored against."""

    clip: int
    start: int
    new_frames: tuple[int, int]
    """The range of frames that no earlier window has covered, counted from `start`."""
    references: Events
    """The labelled events in `new_frames`."""


@collated_whole
class SeldBatch(NamedTuple):
    features: Tensor  # (B, channels, frames, columns), standardised; zeros past the end of a short recording
    tracks: Tensor  # (B, labels, 6, 1 + axes, C), for ADPIT
    single: Tensor  # (B, labels, 1 + axes, C): the activity and position of one source for each class
    tiles: list[Tile]  # empty in training

    def item_at(self, row: int) -> "SeldBatch":
        return SeldBatch(self.features[row], self.tracks[row], self.single[row], self.tiles[row : row + 1])

    @classmethod
    def of_items(cls, items: Sequence["SeldBatch"]) -> "SeldBatch":
        *columns, tiles = zip(*items, strict=True)
        return cls._make([*map(torch.stack, columns), [tile for of_item in tiles for tile in of_item]])


@dataclass(frozen=True)
class Scaler:
    """Standardises the leading channels of features in place. `mean` and `std` are (channels, columns)."""

    mean: Floats
    std: Floats

    def apply(self, features: Floats) -> None:
        for channel, mean, factor in zip(features, self.mean, 1 / self.std, strict=False):
            channel -= mean
            channel *= factor


class SeldSplit(BaseSplit):
    """A split whose items are windows within one recording. It keeps 16 bytes per window and 4 per event in memory."""

    block_size = 64

    def __init__(self, store: Store, clips: NDArray[np.int64], sampling: Sampling, impl: Side, *, trains: bool) -> None:
        info, layout = store.manifest["info"], store.shard_format("features")
        self._clips, self._sampling, self._trains = clips, sampling, trains
        self._reader = (InMemoryReader if impl == "reference" else DirectReader)(store, clips[:, :N_LABELS])
        self._scaler = Scaler(store["mean"].read(), store["std"].read())
        self._audio_format, self._n_classes = info["features"]["audio_format"], info["n_classes"]
        self._axes = [(*CARTESIAN, "distance").index(axis) for axis in info.get("axes", CARTESIAN)]
        self._ratio, self._length = info["frames_per_label"], sampling.window if trains else sampling.eval_window
        self._shape = layout.n_channels, self._length * self._ratio, layout.n_columns

        self._events, self._directions = store["events"], store["directions"]
        self._distances = store["distances"] if "axes" in info else None
        self._event_frames = [self._events.read(*span)[:, FRAME].copy() for span in clips[:, FIRST_EVENT:].tolist()]
        starts = [window_starts(n, self._length, sampling.hop if trains else self._length) for n in clips[:, N_LABELS]]
        self._starts, self._owners = np.concatenate(starts), np.repeat(np.arange(len(clips)), list(map(len, starts)))

    def __len__(self) -> int:
        return len(self._starts)

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """For balanced sampling: each window's rarest class, by event count over the split, or SILENT."""
        classes = [self._events.read(*span)[:, CLASS].copy() for span in self._clips[:, FIRST_EVENT:].tolist()]
        counts = sum(np.bincount(of_clip, minlength=self._n_classes) for of_clip in classes)
        labels = np.full(len(self), SILENT)
        for k, (clip, start) in enumerate(zip(self._owners.tolist(), self._starts.tolist(), strict=True)):
            first, end = self._event_frames[clip].searchsorted([start, start + self._length])
            present = np.unique(classes[clip][first:end])
            if len(present):
                labels[k] = present[np.take(counts, present).argmin()]
        return labels

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> SeldBatch:
        features = np.empty((len(indices), *self._shape), np.float32)
        tracks = np.zeros((len(indices), self._length, 6, 1 + len(self._axes), self._n_classes), np.float32)
        single, tiles = np.zeros_like(tracks[:, :, 0]), []
        windows = zip(self._owners[indices].tolist(), self._starts[indices].tolist(), strict=True)
        for k, (clip, start) in enumerate(windows):
            real = features[k, :, : self._clips[clip, N_FRAMES] - start * self._ratio]
            features[k, :, real.shape[1] :] = 0
            self._reader.read_into(clip, start * self._ratio, real)
            rows = self._event_frames[clip].searchsorted([start, start + self._length])
            first, end = self._clips[clip, FIRST_EVENT] + rows
            table, directions = self._events.read(first, end), self._directions.read(first, end)
            distances = np.full(len(table), np.nan) if self._distances is None else self._distances.read(first, end)
            if self._trains:
                directions = directions @ self._augment(real, np.random.default_rng(seeds[k]))
            else:
                self._scaler.apply(real)
                events = Events.of(table[:, FRAME], table[:, CLASS], directions, table[:, SOURCE], distances)
                tiles.append(self._tile(clip, start, events))
            table[:, FRAME] -= start
            positions = np.column_stack([directions, distances])[:, self._axes]
            write_targets(table, positions, self._sampling.collisions, tracks[k], single[k])
        return SeldBatch(torch.from_numpy(features), torch.from_numpy(tracks), torch.from_numpy(single), tiles)

    def _augment(self, features: Floats, generator: np.random.Generator) -> augment.Rotation:
        """Augment and standardise in place. The channel swap comes first, as it is exact only on raw features."""
        sampling, rotation = self._sampling, np.eye(3)
        swaps, shifts, cuts = generator.random(3) < (sampling.channel_swap, sampling.frequency_shift, sampling.cutout)
        if swaps and self._audio_format == "stereo":
            rotation = augment.swap_stereo(features)
        elif swaps:
            bits = generator.integers(2, size=4).tolist()
            is_foa = self._audio_format == "foa"
            rotation = augment.swap_foa(features, bits) if is_foa else augment.swap_mic(features, bits[:3])
        self._scaler.apply(features)
        if shifts:
            shift = generator.choice([-1, 1]) * generator.integers(1, augment.MAX_SHIFT + 1)
            augment.shift_frequencies(features, int(shift))
        if cuts:
            augment.cut_out(features, generator)
        return rotation

    def _tile(self, clip: int, start: int, events: Events) -> Tile:
        new = new_frames(start, self._length, int(self._clips[clip, N_LABELS]))
        return Tile(clip, start, new, events.take(events.frames >= start + new[0]))
