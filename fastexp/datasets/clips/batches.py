"""Batches from a store of clips."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastexp.datasets.base import BaseSplit, collated_whole
from fastexp.storage.store import Store
from fastexp.support.errors import InputError

DEMO_CATEGORIES = 3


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


@collated_whole
class ClipsBatch(NamedTuple):
    stretches: Stretches  # in training, one crop per clip
    labels: Tensor  # (B,) int64
    roles: NDArray[np.bool_]  # (B, 2): whether each clip is a query, and whether it is in the gallery

    def item_at(self, row: int) -> "ClipsBatch":
        """Return one clip. Its stretches keep their first dimension, since evaluation cuts a long clip into several."""
        features, lengths, owners = (values[self.stretches.owners == row] for values in self.stretches)
        return ClipsBatch(
            Stretches(features[:, : lengths.max()], lengths, owners - row), self.labels[row], self.roles[row]
        )

    @classmethod
    def of_items(cls, items: Sequence["ClipsBatch"]) -> "ClipsBatch":
        clips, labels, roles = zip(*items, strict=True)
        features = pad_sequence([segment for clip in clips for segment in clip.features], batch_first=True)
        lengths = torch.cat([clip.lengths for clip in clips])
        owners = torch.cat([clip.owners + row for row, clip in enumerate(clips)])
        return cls(Stretches(features, lengths, owners), torch.stack(labels), np.stack(roles))


class ClipsSplit(BaseSplit):
    """A split that keeps 24 bytes per clip in memory, and reads the features from disk."""

    def __init__(self, store: Store, split: str, crop_frames: int, limit: int | None = None) -> None:
        clips = store[f"{split}/clips"].read()[:limit]
        self._lengths, self.labels, self._roles = clips[:, 0], clips[:, 1], clips[:, 2:]
        self._starts = self._lengths.cumsum(dtype=np.int64) - self._lengths
        self._features = store[f"{split}/features"]
        self._crop_frames, self._crops = crop_frames, split == "train"
        self._manifest, self.blocks = store.manifest, store.blocks

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def categories(self) -> dict[int, Any]:
        """The category of each label. The demo's words are dealt into a few."""
        classes = self._manifest["info"]["classes"]
        if self._manifest["synthetic"]:
            return {label: label % DEMO_CATEGORIES for label in range(len(classes))}
        if not (pairs := self._manifest["origin"].get("categories")):
            raise InputError("The sampler needs categories. Use a table with a column `category` beside its labels.")
        categories = dict(pairs)
        for label, category in pairs:
            if not category or category != categories[label]:
                problem = f"both {category} and {categories[label]}" if category else "an empty one"
                raise InputError(f"The sampler needs one category for each class, but {classes[label]} has {problem}.")
        return categories

    def places(self, indices: NDArray[np.int64]) -> Any:
        return self._features.places(self._starts[indices], self._starts[indices] + self._lengths[indices])

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> ClipsBatch:
        starts, lengths = self._starts[indices], self._lengths[indices]
        if self._crops:
            n_places = (lengths - self._crop_frames).clip(0) + 1
            starts = starts + (seeds % n_places.astype(np.uint64)).astype(np.int64)
            lengths = lengths.clip(max=self._crop_frames)
        frames = self._features.read_ranges(starts, starts + lengths)
        stretches = Stretches.of(frames, lengths.tolist(), self._crop_frames)
        return ClipsBatch(stretches, torch.from_numpy(self.labels[indices].astype(np.int64)), self._roles[indices] > 0)
