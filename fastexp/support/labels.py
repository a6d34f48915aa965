"""Class labels as users hold them: integers, floats or strings, in a list, an array or a tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.support.errors import ArgumentError


def label_array(labels: Any, name: str = "labels") -> NDArray[Any]:
    """Return a vector of numbers. Strings become their ranks, so nothing depends on a process's hash seed."""
    if hasattr(labels, "detach"):
        labels = (labels.cpu().double() if labels.is_floating_point() else labels).numpy(force=True)
    elif not hasattr(labels, "__array__"):
        labels = list(labels)
        if not labels or isinstance(labels[0], str):
            return _ranks(labels, name)
    values = np.asarray(labels)
    if values.ndim != 1:
        raise ArgumentError(f"{name} must be a vector, not of shape {values.shape}.")
    if values.dtype.kind not in "biuf":  # From a list that mixes kinds, NumPy would make strings of all.
        return _ranks(labels if isinstance(labels, list) else values.tolist(), name)
    if values.dtype.kind == "f":
        if (missing := np.isnan(values)).any():
            raise ArgumentError(f"{name}[{missing.argmax()}] is NaN, and {missing.sum():,} in all.")
        if isinstance(labels, list) and np.abs(values).max() >= 2**53:  # Such integers have just been rounded.
            return _ranks(labels, name)
    return values


def _ranks(labels: list[Any], name: str) -> NDArray[np.int64]:
    distinct = dict.fromkeys(labels)
    for label in distinct:
        if label is None or label != label:
            raise ArgumentError(f"{name}[{labels.index(label)}] is {'None' if label is None else 'NaN'}.")
    try:
        ranks = {label: rank for rank, label in enumerate(sorted(distinct))}
    except TypeError as error:
        kinds = " and ".join(sorted({type(label).__name__ for label in distinct}))
        raise ArgumentError(f"{name} must be all numbers or all strings, not {kinds}.") from error
    return np.fromiter(map(ranks.__getitem__, labels), np.int64, len(labels))
