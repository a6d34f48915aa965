"""Batches of windows from a store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.datasets.base import BaseSplit, collated_whole
from fastexp.datasets.seld.settings import Sampling
from fastexp.datasets.seld.targets import CLASS, FRAME, SOURCE, write_targets
from fastexp.datasets.windows import new_frames, read_floats, window_starts
from fastexp.features.extractor import Floats
from fastexp.features.mel import MICROPHONE_PAIRS
from fastexp.metrics.seld.events import CARTESIAN, Events
from fastexp.protocols import Side
from fastexp.storage.store import Store
from fastexp.support.errors import InputError
from fastexp.support.memory import libraries

# SALSA's augmentations, in place, on one window of (channels, frames, columns).

Rotation = NDArray[np.float64]
"""(3, 3): `directions @ rotation` gives the target directions after a channel swap."""
MIC_SWAPS = (
    ((0, 2, 1, 3), [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
    ((3, 1, 2, 0), [[0, -1, 0], [-1, 0, 0], [0, 0, 1]]),
    ((1, 0, 3, 2), [[1, 0, 0], [0, -1, 0], [0, 0, -1]]),
)
"""Permutations of the microphones, each with the equivalent rotation or reflection of the room."""
FOA_CHANNELS_OF_AXES = (6, 4, 5)
MAX_SHIFT = 9


def swap_foa(features: Floats, bits: Sequence[int]) -> Rotation:
    """Transform FOA features. The four bits say whether to exchange x and y, and whether to negate x, y and z."""
    rotation = np.eye(3)
    if bits[0]:
        features[[1, 3, 4, 6]], rotation = features[[3, 1, 6, 4]], rotation[:, [1, 0, 2]]
    for axis, channel in enumerate(FOA_CHANNELS_OF_AXES):
        if bits[1 + axis]:
            features[channel] *= -1
            rotation[:, axis] *= -1
    return rotation


def swap_stereo(features: Floats) -> Rotation:
    """Exchange left and right, which negates the azimuth."""
    features[:] = features[::-1]
    return np.diag([1.0, -1.0, 1.0])


def swap_mic(features: Floats, bits: Sequence[int]) -> Rotation:
    """Permute the microphones of path differences, or of GCC (ten channels). Each bit applies one of MIC_SWAPS."""
    order, rotation = np.arange(4), np.eye(3)
    for bit, (swap, turn) in zip(bits, MIC_SWAPS, strict=True):
        if bit:
            order, rotation = order[list(swap)], rotation @ turn
    features[:4] = features[order]
    if len(features) == 7:
        paths = np.concatenate([np.zeros_like(features[:1]), features[4:]])
        features[4:] = paths[order[1:]] - paths[order[0]]
        return rotation
    correlations = dict(zip(MICROPHONE_PAIRS, features[4:].copy(), strict=True))
    for out, (a, b) in zip(features[4:], order[np.array(MICROPHONE_PAIRS)].tolist(), strict=True):
        if a < b:
            out[:] = correlations[a, b]
        else:  # The lags run from -M/2 to M/2 - 1, so the first has no opposite.
            out[:, 0], out[:, 1:] = 0, correlations[b, a][:, :0:-1]
    return rotation


def shift_frequencies(features: Floats, shift: int) -> None:
    """Shift the columns, upwards if `shift` is positive, with reflection padding. GCC channels are not shifted."""
    n_columns = features.shape[2]
    for channel in features[: 7 if len(features) == 7 else 4]:
        columns = channel if shift > 0 else channel[:, ::-1]
        gap = columns[:, abs(shift) : 0 : -1].copy()
        kept = channel[:, max(-shift, 0) : n_columns - max(shift, 0)].copy()
        channel[:, max(shift, 0) : n_columns + min(shift, 0)], columns[:, : abs(shift)] = kept, gap


def cut_out(features: Floats, generator: np.random.Generator) -> None:
    """Mask one rectangle, two stripes or eight small holes: the spectra with a random level, the rest with zeros."""
    whole = n_frames, n_columns = features.shape[1:]
    kind = generator.integers(3)
    if kind == 0:
        area = generator.uniform(0.02, 0.3) * n_frames * n_columns
        aspect = np.interp(generator.random(), [0, 1], [0.3 * n_frames / n_columns, 10 / 3])
        shapes = [(min(int((area * aspect) ** 0.5), n_frames - 1), min(int((area / aspect) ** 0.5), n_columns - 1))]
    elif kind == 1:
        frames, columns = (
            generator.integers(1, max(int(share * n), 2)) for share, n in zip((0.15, 0.2), whole, strict=True)
        )
        shapes = [(frames, n_columns), (n_frames, columns)]
    else:
        shapes = [(min(8, n_frames), 8)] * 8
    lowest, highest = features[:4].min(), features[:4].max()
    for shape in shapes:
        frame, column = (generator.integers(n - size + 1) for n, size in zip(whole, shape, strict=True))
        hole = features[:, frame : frame + shape[0], column : column + shape[1]]
        hole[:4], hole[4:] = generator.uniform(lowest, highest), 0


# The two ways to get a window's features, which give identical values.

Clips = NDArray[np.int64]
"""(clips, 2): each clip's first frame in the store's array, and its number of frames."""


class InMemoryReader:
    """The reference. As SALSA does, it loads and concatenates all clips, so it briefly holds the split twice."""

    def __init__(self, store: Store, clips: Clips) -> None:
        with libraries.loading():
            import zarr

        if store.blocks:  # zarr would fetch the shards without checking them.
            Store(store.path, verify=True)
        array: Any = zarr.open_array(str(store.path / "features"), mode="r")
        needed = 2 * 4 * int(clips[:, 1].sum()) * array.shape[0] * array.shape[2]
        if needed > (available := psutil.virtual_memory().available):
            raise InputError(
                f"The reference reader would need {needed / 2**30:,.1f} GiB for these {len(clips):,} recordings, but "
                f"{available / 2**30:,.1f} are available. Compare on fewer with dataset.limit="
                f"{max(int(0.8 * len(clips) * available / needed), 1)}."
            )
        loaded = [
            array[:, first : first + n_frames].astype(np.float32, copy=False) for first, n_frames in clips.tolist()
        ]
        self._features = np.concatenate(loaded, axis=1)
        self._starts = clips[:, 1].cumsum() - clips[:, 1]

    def read_into(self, clip: int, start: int, out: Floats) -> None:
        first = self._starts[clip] + start
        out[:] = self._features[:, first : first + out.shape[1]]


class DirectReader:
    """The optimized reader. It caches nothing, and reads each window from its shard files straight into the batch."""

    def __init__(self, store: Store, clips: Clips) -> None:
        self._windows, self._starts = store.windows("features"), clips[:, 0].tolist()

    def read_into(self, clip: int, start: int, out: Floats) -> None:
        read_floats(self._windows, self._starts[clip] + start, out)

    def places(self, clip: int, start: int, n_frames: int) -> Any:
        return self._windows.places(self._starts[clip] + start, n_frames)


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
        self.blocks = None if impl == "reference" else store.blocks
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

    def places(self, indices: NDArray[np.int64]) -> Iterator[Any]:
        assert isinstance(self._reader, DirectReader)
        for clip, start in zip(self._owners[indices].tolist(), self._starts[indices].tolist(), strict=True):
            n_frames = min(self._shape[1], int(self._clips[clip, N_FRAMES]) - start * self._ratio)
            yield from self._reader.places(clip, start * self._ratio, n_frames)
            first, end = self._clips[clip, FIRST_EVENT:]
            for array in filter(None, (self._events, self._directions, self._distances)):
                yield from array.places([first], [end])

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

    def _augment(self, features: Floats, generator: np.random.Generator) -> Rotation:
        """Augment and standardise in place. The channel swap comes first, as it is exact only on raw features."""
        sampling, rotation = self._sampling, np.eye(3)
        swaps, shifts, cuts = generator.random(3) < (sampling.channel_swap, sampling.frequency_shift, sampling.cutout)
        if swaps and self._audio_format == "stereo":
            rotation = swap_stereo(features)
        elif swaps:
            bits = generator.integers(2, size=4).tolist()
            is_foa = self._audio_format == "foa"
            rotation = swap_foa(features, bits) if is_foa else swap_mic(features, bits[:3])
        self._scaler.apply(features)
        if shifts:
            shift = generator.choice([-1, 1]) * generator.integers(1, MAX_SHIFT + 1)
            shift_frequencies(features, int(shift))
        if cuts:
            cut_out(features, generator)
        return rotation

    def _tile(self, clip: int, start: int, events: Events) -> Tile:
        new = new_frames(start, self._length, int(self._clips[clip, N_LABELS]))
        return Tile(clip, start, new, events.take(events.frames >= start + new[0]))
