"""Metrics of a binary classifier, exact over a whole split."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastexp.support.errors import ArgumentError

BLOCK = 1 << 20


def roc_auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """Compute the exact area under the ROC curve.

    Args:
        scores: (N,) array or tensor, higher for likelier positives. Logits and probabilities both work.
        labels: (N,) 0 or 1.

    Returns:
        The probability that a positive scores above a negative, with a tie counted as one half. NaN if only one class
        occurs, or if any score is NaN.
    """
    values, positive = checked_trials(scores, labels)
    positives, negatives = values[positive], values[~positive]
    if not len(positives) or not len(negatives) or np.isnan(values).any():
        return math.nan
    positives.sort()
    negatives.sort()
    twice_wins = sum(
        int(np.searchsorted(negatives, positives[start : start + BLOCK], side).sum())
        for start in range(0, len(positives), BLOCK)
        for side in ("left", "right")
    )
    return twice_wins / (2 * len(positives) * len(negatives))


def log_loss(logits: ArrayLike, labels: ArrayLike) -> float:
    """Return the mean binary cross entropy in nats, accumulated in float64.

    Args:
        logits: (N,) array or tensor, the log-odds of the positive class.
        labels: (N,) 0 or 1.
    """
    values, positive = checked_trials(logits, labels)
    total = 0.0
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK].astype(np.float64)
        total += float(np.logaddexp(0, np.where(positive[start : start + BLOCK], -block, block)).sum())
    return total / len(values)


def checked_trials(scores: ArrayLike, labels: ArrayLike) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    values, classes = _array(scores), _array(labels)
    if values.ndim != 1 or values.shape != classes.shape or not len(values):
        raise ArgumentError(f"labels and scores must be equally long vectors, not {classes.shape} and {values.shape}.")
    if classes.dtype != bool and ((classes != 0) & (classes != 1)).any():
        raise ArgumentError("labels must be 0 or 1.")
    return values, classes.astype(bool, copy=False)


def _array(values: Any) -> NDArray[Any]:
    """Convert to NumPy, including tensors that require gradients, are on a GPU, or are bfloat16."""
    return np.asarray(values.cpu().double().numpy(force=True) if hasattr(values, "detach") else values)
