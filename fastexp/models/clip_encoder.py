"""A small convolutional encoder of audio clips."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.support.errors import ArgumentError, check_range

KERNEL = 5


class ClipEncoder(nn.Module):
    """Convolutions over time, all but the first with stride 2; their mean and maximum; and a linear layer.

    In evaluation, neither padding nor the rest of the batch changes a clip's embedding.

    Args:
        normalize: Whether the embeddings have length 1.
    """

    heads = ("embedding",)

    def __init__(
        self,
        n_mels: int,
        *,
        widths: Sequence[int] = (64, 64, 128),
        embedding_dim: int = 64,
        normalize: bool = True,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        check_range("embedding_dim", embedding_dim, at_least=1)
        if not widths or any(not hasattr(width, "__index__") or width < 1 for width in widths):
            raise ArgumentError(f"widths must be whole numbers from 1, not {list(widths)}.")
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(a, b, KERNEL, 2 if k else 1, KERNEL // 2, bias=not batch_norm),
                nn.BatchNorm1d(b) if batch_norm else nn.Identity(),
                nn.ReLU(),
            )
            for k, (a, b) in enumerate(pairwise([n_mels, *widths]))
        )
        self.output = nn.Linear(2 * widths[-1], embedding_dim)
        self.normalize = normalize

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """(B, embedding_dim) from (B, frames, n_mels), which are zero past each clip's length."""
        states = features.mT
        for k, layer in enumerate(self.layers):
            states, lengths = layer(states), (lengths + 1) // 2 if k else lengths
            states = states * (torch.arange(states.shape[2], device=states.device) < lengths[:, None, None])
        embeddings: Tensor = self.output(torch.cat([states.sum(2) / lengths[:, None], states.amax(2)], 1))
        return F.normalize(embeddings.to(features.dtype)) if self.normalize else embeddings
