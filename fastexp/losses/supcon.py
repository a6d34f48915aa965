"""Supervised contrastive loss (Khosla et al., 2020, arXiv:2004.11362)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.tensors import working_dtype
from fastexp.losses.triplet import check_embeddings, pair_masks
from fastexp.support.errors import check_range


def supcon_loss(embeddings: Tensor, labels: Any, *, temperature: float = 0.1) -> Tensor:
    """Compute the supervised contrastive loss: the cross entropy of each row's positives among all other rows.

    Args:
        embeddings: (B, D) floats. They are normalised, and compared by cosine similarity.
        labels: (B,) integers, floats or strings. Rows with the same label are positives of each other.
        temperature: The divisor of the similarities.

    Returns:
        The scalar mean over the rows that have a positive, or 0 if none has. Half precision gives float32.
    """
    check_range("temperature", temperature, above=0)
    positive, negative = pair_masks(check_embeddings(embeddings, labels))
    with torch.autocast(embeddings.device.type, enabled=False):
        units = F.normalize(embeddings.to(working_dtype(embeddings)))
        scores = units @ units.T / temperature
    log_shares = scores.where(positive | negative, torch.finfo(scores.dtype).min).log_softmax(1)
    losses = -log_shares.where(positive, 0).sum(1) / positive.sum(1).clamp(min=1)
    return losses.sum() / positive.any(1).sum().clamp(min=1)


class SupConLoss(nn.Module):
    """The supervised contrastive loss as a module. Its arguments are those of `supcon_loss`."""

    head = "embedding"

    def __init__(self, *, temperature: float = 0.1) -> None:
        super().__init__()
        check_range("temperature", temperature, above=0)
        self.temperature = temperature

    def forward(self, embeddings: Tensor, labels: Any) -> Tensor:
        """Return the scalar loss of (B, D) embeddings with (B,) labels."""
        return supcon_loss(embeddings, labels, temperature=self.temperature)
