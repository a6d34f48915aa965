"""Windows of a user's own features, with their targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.datasets.base import BaseSplit, collated_whole
from fastexp.datasets.windows import read_floats, window_starts
from fastexp.storage.store import Store
from fastexp.support.errors import ArgumentError, check_counts
from fastexp.support.terminal import log


@collated_whole
class WithTargets(tuple[Tensor, ...]):
    """Features, and then each target. Stacked anew, batches this large would fragment the heap by hundreds of MB."""

    @classmethod
    def of_items(cls, items: Sequence["WithTargets"]) -> "WithTargets":
        return cls(map(torch.stack, zip(*items, strict=True)))


class FeatureWindows(BaseSplit):
    """An item is a tuple, as in a TensorDataset: (channels, length, columns) float32 features, and each target.

    Attributes:
        recordings, starts: (windows,) each window's recording, and its first frame in that recording.
    """

    def __init__(self, store: Store, length: int, hop: int) -> None:
        info = store.manifest["info"]
        self._ratio, self._length = info["frames_per_label"], length
        check_counts(length=length, hop=hop)
        if length % self._ratio or hop % self._ratio:
            raise ArgumentError(f"length and hop must be multiples of {self._ratio} frames, not {length} and {hop}.")
        self._features, self._layout = store.windows("features"), store.shard_format("features")
        self._targets = [(store[f"target_{k}"], per_frame) for k, per_frame in enumerate(info["per_frame"], 1)]
        self._sizes = store["recordings"].read()
        self._firsts = self._sizes.cumsum(0) - self._sizes

        starts = [window_starts(n, length // self._ratio, hop // self._ratio) for n in self._sizes[:, 1].tolist()]
        self.recordings = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        self.starts = np.concatenate(starts) * self._ratio
        if n_short := (self._sizes[:, 0] < length).sum():
            log.warning(f"{n_short:,} recording(s) are shorter than a window of {length:,} frames, and are padded.")

    def __len__(self) -> int:
        return len(self.starts)

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> WithTargets:
        recordings, starts = self.recordings[indices], self.starts[indices]
        features = np.empty((len(indices), self._layout.n_channels, self._length, self._layout.n_columns), np.float32)
        for window, recording, start in zip(features, recordings, starts.tolist(), strict=True):
            n_left = int(self._sizes[recording, 0]) - start
            read_floats(self._features, int(self._firsts[recording, 0]) + start, window[:, :n_left])
            window[:, n_left:] = 0
        targets = [
            self._label_frames(array, recordings, starts // self._ratio) if per_frame else array.take(recordings)
            for array, per_frame in self._targets
        ]
        return WithTargets(map(torch.from_numpy, [features, *targets]))

    def _label_frames(self, array: Any, recordings: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[Any]:
        length, firsts = self._length // self._ratio, self._firsts[recordings, 1] + starts
        n_real = np.minimum(self._sizes[recordings, 1] - starts, length)
        rows = np.zeros((len(starts), length, *array.shape[1:]), array.dtype)
        rows[np.arange(length) < n_real[:, None]] = array.read_ranges(firsts, firsts + n_real)
        return rows
