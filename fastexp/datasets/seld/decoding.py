"""Decoding a model's output into events."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastexp.metrics.seld.events import CARTESIAN, Events

THRESHOLDS = {"multi_accdoa": 0.5, "accdoa": 0.5, "sed_doa": 0.3}
SAME_SOURCE_WITHIN_DEGREES = 15


def decode(
    output: NDArray[np.float32],
    head: str,
    n_classes: int,
    threshold: float | None = None,
    axes: Sequence[str] = CARTESIAN,
) -> Events:
    """Decode (frames, values) outputs. `threshold` is a probability for "sed_doa", and otherwise a vector norm."""
    threshold = THRESHOLDS[head] if threshold is None else threshold
    values = output.astype(np.float64).reshape(len(output), -1, n_classes).transpose(0, 2, 1)
    if head == "sed_doa":
        tracks, active = _widened(values[:, :, None, 1:], axes), values[:, :, :1] >= np.log(threshold / (1 - threshold))
    else:
        tracks = _widened(values.reshape(len(output), n_classes, -1, len(axes)), axes)
        active = np.linalg.norm(tracks[..., :3], axis=3) > threshold
    if head == "multi_accdoa":
        tracks, active = _merge_close_tracks(tracks, active)
    frames, classes, _ = active.nonzero()
    return Events.of(frames, classes, tracks[active, :3], active.cumsum(2)[active] - 1, tracks[active, 3])


def _widened(tracks: NDArray[np.float64], axes: Sequence[str]) -> NDArray[np.float64]:
    """To x, y, z and distance. Where the model has none, z is 0 and the distance NaN."""
    given = dict(zip(axes, np.moveaxis(tracks, -1, 0), strict=True))
    zeros = np.zeros(tracks.shape[:-1])
    return np.stack([given["x"], given["y"], given.get("z", zeros), given.get("distance", zeros + np.nan).clip(0)], -1)


def _merge_close_tracks(tracks: NDArray[np.float64], active: NDArray[np.bool_]) -> tuple[np.ndarray, np.ndarray]:
    """Deactivate the tracks that point in about the same direction, and put their mean in a fourth track."""
    units = tracks[..., :3] / np.linalg.norm(tracks[..., :3], axis=3, keepdims=True).clip(1e-30)
    cosines = (units * np.roll(units, 1, 2)).sum(3)
    close_to_previous = active & np.roll(active, 1, 2) & (cosines > np.cos(np.radians(SAME_SOURCE_WITHIN_DEGREES)))
    merged = close_to_previous | np.roll(close_to_previous, -1, 2)
    total = (tracks * merged[..., None]).sum(2, keepdims=True)
    total[..., 3] /= merged.sum(2, keepdims=True).clip(1)  # A direction's length does not matter.
    return np.concatenate([tracks, total], 2), np.concatenate([active & ~merged, merged.any(2, keepdims=True)], 2)
