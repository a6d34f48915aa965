"""Batches from a store of clips."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.storage.store import Store


class Stretches(NamedTuple):
    """Segments of clips, each at most one crop long."""

    features: Tensor  # (S, frames, n_mels) dB, padded
    lengths: Tensor  # (S,)
    owners: Tensor  # (S,): the index of each segment's clip

    @classmethod
    def of(cls, frames: NDArray[np.float32], clip_lengths: Sequence[int], crop_frames: int) -> "Stretches":
        """Cut each clip into equal segments. `frames` holds the clips' features, concatenated."""
        totals = np.asarray(clip_lengths)
        n_parts = -(-totals // crop_frames)
        owners = np.repeat(np.arange(len(totals)), n_parts)
        part = np.arange(len(owners)) - (n_parts.cumsum() - n_parts)[owners]
        starts, stops = (totals[owners] * k // n_parts[owners] for k in (part, part + 1))
        lengths = (stops - starts).astype(np.int64)
        features = np.zeros((len(lengths), lengths.max(), frames.shape[1]), np.float32)
        features[np.arange(lengths.max()) < lengths[:, None]] = frames
        return cls(*map(torch.from_numpy, (features, lengths, owners)))


class ClipsBatch(NamedTuple):
    stretches: Stretches  # in training, one crop per clip
    labels: Tensor  # (B,) int64
    roles: NDArray[np.bool_]  # (B, 2): whether each clip is a query, and whether it is in the gallery


class ClipsSplit:
    """A split that keeps 24 bytes per clip in memory, and reads the features from disk."""

    def __init__(self, store: Store, split: str, crop_frames: int, limit: int | None = None) -> None:
        clips = store[f"{split}/clips"].read()[:limit]
        self._lengths, self.labels, self._roles = clips[:, 0], clips[:, 1], clips[:, 2:]
        self._starts = self._lengths.cumsum(dtype=np.int64) - self._lengths
        self._features = store[f"{split}/features"]
        self._crop_frames, self._crops = crop_frames, split == "train"

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> ClipsBatch:
        starts, lengths = self._starts[indices], self._lengths[indices]
        if self._crops:
            n_places = (lengths - self._crop_frames).clip(0) + 1
            starts = starts + (seeds % n_places.astype(np.uint64)).astype(np.int64)
            lengths = lengths.clip(max=self._crop_frames)
        frames = self._features.read_ranges(starts, starts + lengths)
        stretches = Stretches.of(frames, lengths.tolist(), self._crop_frames)
        return ClipsBatch(stretches, torch.from_numpy(self.labels[indices].astype(np.int64)), self._roles[indices] > 0)
