"""A small convolutional encoder of audio clips."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.support.errors import ArgumentError, check_range

KERNEL = 5


class ClipEncoder(nn.Module):
    """Embeds log-mel clips with convolutions over time, mean and max pooling, and a linear layer.

    In evaluation, neither padding nor the rest of the batch changes a clip's embedding.

    Args:
        n_mels: The number of mel bands in the input.
        widths: The output channels of each convolution. All but the first have stride 2.
        embedding_dim: The size of an embedding.
        normalize: Whether to scale the embeddings to unit norm.
        batch_norm: Whether batch normalization follows each convolution.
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
        """Map (B, frames, n_mels) features, zero-padded beyond their (B,) `lengths`, to (B, embedding_dim)."""
        states = features.mT
        for k, layer in enumerate(self.layers):
            states, lengths = layer(states), (lengths + 1) // 2 if k else lengths
            states = states * (torch.arange(states.shape[2], device=states.device) < lengths[:, None, None])
        embeddings: Tensor = self.output(torch.cat([states.sum(2) / lengths[:, None], states.amax(2)], 1))
        return F.normalize(embeddings.to(features.dtype)) if self.normalize else embeddings
