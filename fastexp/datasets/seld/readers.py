"""The two ways to get a window's features, which give identical values."""

from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from fastexp.datasets.windows import read_floats
from fastexp.features.stft import Floats
from fastexp.storage.store import Store
from fastexp.support.errors import InputError
from fastexp.support.memory import libraries

Clips = NDArray[np.int64]
"""(clips, 2): each clip's first frame in the store's array, and its number of frames."""


class InMemoryReader:
    """The reference. As SALSA does, it loads and concatenates all clips, so it briefly holds the split twice."""

    def __init__(self, store: Store, clips: Clips) -> None:
        with libraries.loading():
            import zarr

        array: Any = zarr.open_array(store.path / "features", mode="r")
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
