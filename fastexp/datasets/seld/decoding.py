"""Decoding a model's output into events."""

import numpy as np
from numpy.typing import NDArray

from fastexp.metrics.seld.events import Events

THRESHOLDS = {"multi_accdoa": 0.5, "accdoa": 0.5, "sed_doa": 0.3}
SAME_SOURCE_WITHIN_DEGREES = 15


def decode(output: NDArray[np.float32], head: str, n_classes: int, threshold: float | None = None) -> Events:
    """Decode (frames, values) outputs. `threshold` is a probability for "sed_doa", and otherwise a vector norm."""
    threshold = THRESHOLDS[head] if threshold is None else threshold
    values = output.astype(np.float64).reshape(len(output), -1, n_classes).transpose(0, 2, 1)
    if head == "sed_doa":
        vectors, active = values[:, :, None, 1:], values[:, :, :1] >= np.log(threshold / (1 - threshold))
    else:
        vectors = values.reshape(len(output), n_classes, -1, 3)
        active = np.linalg.norm(vectors, axis=3) > threshold
    if head == "multi_accdoa":
        vectors, active = _merge_close_tracks(vectors, active)
    frames, classes, _ = active.nonzero()
    return Events.of(frames, classes, vectors[active], sources=active.cumsum(2)[active] - 1)


def _merge_close_tracks(vectors: NDArray[np.float64], active: NDArray[np.bool_]) -> tuple[np.ndarray, np.ndarray]:
    """Deactivate the tracks that point in about the same direction, and put their mean direction in a fourth track."""
    units = vectors / np.linalg.norm(vectors, axis=3, keepdims=True).clip(1e-30)
    cosines = (units * np.roll(units, 1, 2)).sum(3)
    close_to_previous = active & np.roll(active, 1, 2) & (cosines > np.cos(np.radians(SAME_SOURCE_WITHIN_DEGREES)))
    merged = close_to_previous | np.roll(close_to_previous, -1, 2)
    total = (vectors * merged[..., None]).sum(2, keepdims=True)
    return np.concatenate([vectors, total], 2), np.concatenate([active & ~merged, merged.any(2, keepdims=True)], 2)
