"""A small convolutional encoder of audio clips."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.models.batch_norm import can_fuse, fused_norm_relu
from fastexp.models.fused import FusedModel
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_range

KERNEL = 5
LENGTH_STEP = 256
"""Joined clips are padded to a multiple of this, since oneDNN compiles a convolution for each length."""


class ClipEncoder(FusedModel):
    """Embeds log-mel clips with convolutions over time, mean and max pooling, and a linear layer.

    In evaluation, neither padding nor the rest of the batch changes a clip's embedding.

    Args:
        n_mels: The number of mel bands in the input.
        widths: The output channels of each convolution. All but the first have stride 2.
        embedding_dim: The size of an embedding.
        normalize: Whether to scale the embeddings to unit norm.
        batch_norm: Whether batch normalization follows each convolution.
        impl: "optimized" trains on the CPU without the padding, and with one kernel for batch norm and ReLU. Both
            sides have the same `state_dict`, and agree up to rounding.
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
        impl: Side = "optimized",
    ) -> None:
        super().__init__(impl)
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
        """Map (B, frames, n_mels) features, padded beyond their (B,) `lengths`, to (B, embedding_dim)."""
        layers: Any = self.layers
        n_frames = [_halved(features.shape[1], k) for k in range(len(layers))]
        can_pack = self.is_fused and len(features) * n_frames[-1] > 1 and not torch.compiler.is_compiling()
        if can_pack and all(can_fuse(features, norm) for _, norm, _ in layers):
            states = self._without_padding(features, lengths, n_frames)
        else:
            states = features.where(_is_real(lengths, n_frames[0], 0), 0)
            for k, (convolution, norm, relu) in enumerate(layers):
                maps = _convolved(convolution, states)
                states = relu(norm(maps.flatten(0, 1))).view_as(maps) * _is_real(lengths, n_frames[k], k)
        pooled = torch.cat([states.sum(1) / _halved(lengths, len(layers) - 1)[:, None], states.amax(1)], 1)
        embeddings: Tensor = self.output(pooled)
        return F.normalize(embeddings.to(features.dtype)) if self.normalize else embeddings

    def _without_padding(self, features: Tensor, lengths: Tensor, n_frames: list[int]) -> Tensor:
        """Convolve the clips as one sequence, with just enough zeros between them. Return the padded states.

        Farther from a clip, a convolution gives zeros, which batch norm needs only to count.
        """
        layers: Any = self.layers
        n_clips, depth, sizes = len(features), len(layers) - 1, lengths.numpy().clip(0, n_frames[0])
        # Each clip has a slot, of whole frames of the last layer. No layer's window reaches two clips.
        slots = (_halved(sizes, depth) + (KERNEL - 1) // (2 if depth else 1)) << depth
        slots[-1] += -slots.sum() % max(LENGTH_STEP, 1 << depth)
        starts, clips = slots.cumsum() - slots, np.repeat(np.arange(n_clips), slots)
        frames = np.arange(len(clips)) - starts[clips]
        sources = torch.from_numpy(clips * n_frames[0] + frames.clip(max=n_frames[0] - 1))
        states = features.flatten(0, 1).index_select(0, sources).index_fill_(0, _where(frames >= sizes[clips]), 0)[None]
        for k, (convolution, norm, _) in enumerate(layers):
            own_frames, own_sizes = frames[:: 1 << k] >> k, sizes[clips[:: 1 << k]]
            # Before this frame, a window reaches its own clip. From it on, the next clip or none.
            reach = _halved(_halved(own_sizes, k - 1) + KERNEL // 2, 1) if k else own_sizes + KERNEL // 2
            maps = _convolved(convolution, states).index_fill(1, _where(own_frames >= reach.clip(max=n_frames[k])), 0)
            is_real = torch.from_numpy(np.repeat(own_frames < _halved(own_sizes, k), maps.shape[2])).view(
                1, *maps.shape
            )
            states = fused_norm_relu(maps[None], norm, kept=is_real, n_values=n_clips * n_frames[k]).squeeze(0)
        last = np.minimum(np.arange(n_frames[-1]), (slots[:, None] >> depth) - 1)  # A slot ends with zeros.
        rows = torch.from_numpy((starts[:, None] >> depth) + last)
        return states.squeeze(0).index_select(0, rows.ravel()).view(*rows.shape, -1)


def _convolved(layer: nn.Conv1d, states: Tensor) -> Tensor:
    """Convolve (B, frames, channels) as 2-D maps, which may have their channels last. `Conv1d` would copy them."""
    maps = states[:, None].permute(0, 3, 1, 2)
    maps = F.conv2d(maps, layer.weight[:, :, None], layer.bias, (1, *layer.stride), (0, KERNEL // 2))
    return maps.permute(0, 2, 3, 1).squeeze(1)


def _halved(lengths: Any, n_times: int) -> Any:
    return (lengths + (1 << n_times) - 1) // (1 << n_times)


def _is_real(lengths: Tensor, n_frames: int, n_halvings: int) -> Tensor:
    return torch.arange(n_frames, device=lengths.device).lt(_halved(lengths, n_halvings)[:, None])[..., None]


def _where(flags: Any) -> Tensor:
    return torch.from_numpy(np.flatnonzero(flags))
