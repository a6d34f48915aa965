"""A store of a user's own features, in place of `np.concatenate(recordings, axis=1)`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.windows import read_floats
from fastexp.storage.cache import create_once
from fastexp.storage.shards import Compression, ShardFormat, StoredFloat, write_shards
from fastexp.storage.store import Store
from fastexp.storage.writer import RowWriter, StoreWriter
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_counts
from fastexp.support.machine import default_cache_dir

if TYPE_CHECKING:
    from fastexp.datasets.feature_windows import FeatureWindows

KIND = "features"


def write_features(
    path: str | PathLike[str],
    recordings: Iterable[Any],
    *,
    frames_per_label: int = 1,
    dtype: StoredFloat = "float32",
    compression: Compression = "none",
) -> FeatureStore:
    """Write features to a new Zarr store, holding one recording in memory at a time.

    Args:
        path: The store's folder, which must not exist. It appears only once it is whole.
        recordings: Each is an array or tensor of (channels, frames, columns), or a tuple of that and its targets. A
            target is one number for the recording, or an array with a row for each label frame.
        frames_per_label: The feature frames in one label frame. A recording may end up to that many after its labels.
        dtype: The features are stored as "float32" or "float16". Targets keep their dtype.
        compression: "none", or "lz4", which is lossless and slower to read.

    Returns:
        The opened store.
    """
    check_counts(frames_per_label=frames_per_label)
    check_choice("dtype", dtype, get_args(StoredFloat))
    check_choice("compression", compression, get_args(Compression))
    if isinstance(recordings, tuple) or hasattr(recordings, "shape"):
        raise ArgumentError("recordings must be a list or a generator, with an entry for each recording.")

    def fill(folder: Path) -> None:
        _Writing(StoreWriter(folder), frames_per_label, dtype).write(iter(recordings), compression)

    if not create_once(folder := Path(path).expanduser(), fill):
        raise InputError(f"{folder} exists already. Open it with FeatureStore, or delete it to write it anew.")
    return FeatureStore(folder)


class FeatureStore:
    """The features that `write_features` wrote. It holds none of them in memory, and may be forked or pickled.

    `store[:, start:stop]` reads those frames as float32, as if all recordings were concatenated along time.

    Args:
        path: The store's folder.

    Attributes:
        shape: (channels, frames, columns) of all recordings together.
        starts: (recordings + 1,) the first frame of each recording, and then the end of the last.
    """

    ndim, dtype = 3, np.dtype(np.float32)

    def __init__(self, path: str | PathLike[str]) -> None:
        if not Path(path).expanduser().is_dir():
            raise InputError(f"There is no store {path}. `write_features` writes one.")
        self._store = store = Store(Path(path).expanduser().absolute(), default_cache_dir())
        if (kind := store.manifest.get("kind")) != KIND:
            raise InputError(f"{path} was not written by write_features. Open it with dataset={kind} dataset.store=.")
        self._reader, layout = store.windows("features"), store.shard_format("features")
        self.starts: NDArray[np.int64] = np.append(0, store["recordings"].read()[:, 0].cumsum())
        self.shape = layout.n_channels, int(self.starts[-1]), layout.n_columns

    def __getitem__(self, key: Any) -> NDArray[np.float32]:
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((k for k, part in enumerate(keys) if part is ...), len(keys))
        keys[gap : gap + 1] = [slice(None)] * (3 - len(keys) + (gap < len(keys)))
        channels, frames, *columns = keys
        if channels is None or not isinstance(frames, slice) or frames.step not in (None, 1):
            raise IndexError("Select consecutive frames, as in store[:, start:stop].")
        span = range(self.shape[1])[frames]
        read_floats(self._reader, span.start, out := np.empty((self.shape[0], len(span), self.shape[2]), np.float32))
        selected: NDArray[np.float32] = out[channels, :, *columns]
        return selected

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.float32]:
        return self[...]

    def windows(self, length: int, hop: int | None = None) -> FeatureWindows:
        """Return a torch Dataset of windows, each within one recording, with their targets.

        Args:
            length: The frames in a window, a multiple of `frames_per_label`.
            hop: The frames from one window to the next, likewise. None is `length`. A last window ends with its
                recording, and a recording shorter than a window is padded with zeros.
        """
        from fastexp.datasets.feature_windows import FeatureWindows  # It needs torch, and writing does not.

        return FeatureWindows(self._store, length, length if hop is None else hop)


class _Writing:
    """The store has `features`, `target_1` and so on, and in `recordings` each one's frames and label frames."""

    def __init__(self, store: StoreWriter, frames_per_label: int, dtype: StoredFloat) -> None:
        self._store, self._frames_per_label, self._dtype = store, frames_per_label, dtype
        self._sizes = store.array("recordings", np.int64, (2,), ("recording", "size"))
        self._targets: list[RowWriter] = []
        self._form, self._n_frames = "", 0

    def write(self, recordings: Iterator[Any], compression: Compression) -> None:
        if (first := next(recordings, None)) is None:
            raise ArgumentError("recordings is empty.")
        features, *targets = self._arrays(first)
        for k, target in enumerate(targets, 1):
            dimensions = (
                "label_frame" if target.ndim else "recording",
                *(f"axis_{k}_{j}" for j in range(1, target.ndim)),
            )
            self._targets.append(self._store.array(f"target_{k}", target.dtype, target.shape[1:], dimensions))
        self._form = _form(features, targets)
        self._store.info = {"frames_per_label": self._frames_per_label, "per_frame": [t.ndim > 0 for t in targets]}

        layout = ShardFormat(len(features), features.shape[2], self._dtype, compression)
        (folder := self._store.folder / "features").mkdir()
        shards = write_shards(folder, map(self._add, chain([first], recordings)), layout)
        self._store.adopt_shards("features", layout, shards, self._n_frames)
        self._store.flush()
        self._store.describe(kind=KIND)

    def _add(self, recording: Any) -> NDArray[Any]:
        """Store a recording's targets and sizes, and return its features."""
        (features, *targets), where = self._arrays(recording), f"recordings[{len(self._sizes)}]"
        if (form := _form(features, targets)) != self._form:
            raise ArgumentError(f"{where} is {form}, but the first is {self._form}.")
        n_frames, ratio = features.shape[1], self._frames_per_label
        rows = {len(target) for target in targets if target.ndim} or {-(-n_frames // ratio)}
        if len(rows) > 1 or not -ratio < n_frames - min(rows) * ratio <= ratio - (ratio == 1):
            raise ArgumentError(
                f"{where} has {n_frames:,} frames, but targets of {' and '.join(map(str, sorted(rows)))} rows. "
                f"Each needs a row for every {ratio} frame(s): set frames_per_label, or make it a single number."
            )
        with np.errstate(over="ignore"):
            stored = features.astype(self._dtype, copy=False)
        if stored is not features and (np.isinf(stored) & np.isfinite(features)).any():
            raise ArgumentError(f"{where} has values too large for dtype={self._dtype}.")
        for writer, target in zip(self._targets, targets, strict=True):
            writer.append(np.atleast_1d(target))
        self._sizes.append([[n_frames, min(rows)]])
        self._n_frames += n_frames
        return stored

    def _arrays(self, recording: Any) -> list[NDArray[Any]]:
        parts = recording if isinstance(recording, tuple) else (recording,)
        where = f"recordings[{len(self._sizes)}]"
        if isinstance(recording, list):
            raise ArgumentError(f"{where} must be an array, or a tuple of that and its targets; not a list.")
        arrays = list(map(_as_array, parts))
        if other := [array.dtype for array in arrays if array.dtype.kind not in "biuf"]:
            raise ArgumentError(f"{where} must hold real numbers, not {other[0]}.")
        if arrays[0].ndim != 3 or not arrays[0].size:
            raise ArgumentError(
                f"{where} must have features of (channels, frames, columns), not {arrays[0].shape}. "
                "For one channel, pass features[None]."
            )
        return arrays


def _as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = (values.float() if "bfloat16" in str(values.dtype) else values).numpy(force=True)
    return np.asarray(values)


def _form(features: NDArray[Any], targets: list[NDArray[Any]]) -> str:
    """Return what all recordings must share."""
    shapes = [f"{t.dtype} ({', '.join(['rows', *map(str, t.shape[1:])][: t.ndim])})" for t in targets]
    return ", ".join([f"({len(features)}, frames, {features.shape[2]})", *shapes])
