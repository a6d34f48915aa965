"""The input checks of losses over a batch of embeddings."""

from typing import Any

import torch
from torch import Tensor

from fastexp.support.errors import ArgumentError
from fastexp.support.labels import label_array


def check_embeddings(embeddings: Tensor, labels: Any) -> Tensor:
    """Check both shapes, and return the labels as a tensor on the embeddings' device. Integer ones cause no sync."""
    if embeddings.ndim != 2 or not embeddings.is_floating_point() or not embeddings.shape[1]:
        shape = tuple(embeddings.shape)
        raise ArgumentError(f"embeddings must be floats of shape (B, D), not {embeddings.dtype} {shape}.")
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        values = label_array(labels)
        labels = torch.from_numpy(values.astype("float64" if values.dtype.kind == "f" else "int64"))
    if labels.shape != embeddings.shape[:1]:
        raise ArgumentError(f"labels must have shape ({len(embeddings)},), not {tuple(labels.shape)}.")
    checked: Tensor = labels.to(embeddings.device, labels.dtype if labels.is_floating_point() else torch.int64)
    return checked


def pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Two (B, B) masks: whether column j is a positive of row i (same label, j != i), and whether it is a negative."""
    negative = labels[:, None] != labels
    return ~negative & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device), negative
