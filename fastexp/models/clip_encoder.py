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
JOIN_BELOW = 0.6
"""Joining clips pays if they fill less than this share of the padded batch."""
N_ROWS, LENGTH_STEP = 4, 32
"""Clips are joined into a few rows, for threads to share. oneDNN compiles a convolution for each length of them."""


class ClipEncoder(FusedModel):
    """Embeds log-mel clips with convolutions over time, mean and max pooling, and a linear layer.

    In evaluation, neither padding nor the rest of the batch changes a clip's embedding.

    Args:
        n_mels: The number of mel bands in the input.
        widths: The output channels of each convolution. All but the first have stride 2.
        embedding_dim: The size of an embedding.
        normalize: Whether to scale the embeddings to unit norm.
        batch_norm: Whether batch normalization follows each convolution.
        impl: "optimized" trains on the CPU without the padding, if that is over 40% of a batch. Both sides have the
            same `state_dict`, and agree up to rounding.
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
            nn.ModuleList(
                [
                    nn.Conv1d(a, b, KERNEL, 2 if k else 1, KERNEL // 2, bias=not batch_norm),
                    nn.BatchNorm1d(b) if batch_norm else nn.Identity(),
                    nn.ReLU(),
                ]
            )
            for k, (a, b) in enumerate(pairwise([n_mels, *widths]))
        )
        self.output = nn.Linear(2 * widths[-1], embedding_dim)
        self.normalize = normalize

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Map (B, frames, n_mels) features, padded beyond their (B,) `lengths`, to (B, embedding_dim)."""
        layers: Any = self.layers
        n_frames = [_halved(features.shape[1], k) for k in range(len(layers))]
        fuses = self.is_fused and len(features) * n_frames[-1] > 1 and all(can_fuse(features, x[1]) for x in layers)
        if fuses and not torch.compiler.is_compiling() and int(lengths.sum()) < JOIN_BELOW * len(lengths) * n_frames[0]:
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
        """Convolve the clips end to end, with just enough zeros between them. Return the padded states.

        Farther from a clip, a convolution gives zeros, which batch norm needs only to count.
        """
        layers: Any = self.layers
        n_clips, depth, sizes = len(features), len(layers) - 1, lengths.numpy().clip(0, n_frames[0])
        slots = _slots(sizes, depth)
        starts, clips = slots.cumsum() - slots, np.repeat(np.arange(n_clips), slots)
        frames = np.arange(len(clips)) - starts[clips]
        sources = torch.from_numpy(clips * n_frames[0] + frames.clip(max=n_frames[0] - 1))
        states = features.flatten(0, 1).index_select(0, sources).index_fill_(0, _where(frames >= sizes[clips]), 0)
        for k, (convolution, norm, _) in enumerate(layers):
            own_frames, own_sizes = frames[:: 1 << k] >> k, sizes[clips[:: 1 << k]]
            # Before this frame, a window reaches its own clip. From it on, the next clip or none.
            reach = _halved(_halved(own_sizes, k - 1) + KERNEL // 2, 1) if k else own_sizes + KERNEL // 2
            maps = _convolved(convolution, states.view(min(n_clips, N_ROWS), -1, states.shape[-1]))
            maps = _Zeroed.apply(maps.contiguous(), _where(own_frames >= reach.clip(max=n_frames[k])))[None]
            is_real = torch.from_numpy(np.repeat(own_frames < _halved(own_sizes, k), maps.shape[3]))
            states = fused_norm_relu(maps, norm, kept=is_real, n_values=n_clips * n_frames[k])
        last = np.minimum(np.arange(n_frames[-1]), (slots[:, None] >> depth) - 1)  # A slot ends with zeros.
        rows = torch.from_numpy((starts[:, None] >> depth) + last)
        return states.flatten(0, 2).index_select(0, rows.ravel()).view(*rows.shape, -1)


def _slots(sizes: Any, depth: int) -> Any:
    """Return each clip's frames with the zeros after it, such that they fill rows of one length."""
    # A slot holds whole frames of the last layer, and no layer's window reaches two clips.
    slots = (_halved(sizes, depth) + (KERNEL - 1) // (2 if depth else 1)) << depth
    n_rows, ends = min(len(slots), N_ROWS), slots.cumsum()
    lasts = np.abs(ends[:, None] - ends[-1] * np.arange(1, n_rows + 1) / n_rows).argmin(0)
    if len(np.unique(lasts)) < n_rows:
        lasts = np.arange(len(slots) - n_rows, len(slots))
    used = np.diff(ends[lasts], prepend=0)
    slots[lasts] += used.max() + -used.max() % max(LENGTH_STEP, 1 << depth) - used
    return slots


class _Zeroed(torch.autograd.Function):
    """Zeroes some frames and their gradients without a copy, since only the kernel reads the one or makes the other."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, frames: Tensor) -> Tensor:
        ctx.frames = frames
        return maps.detach().flatten(0, 1).index_fill_(0, frames, 0).view_as(maps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream.flatten(0, 1).index_fill_(0, ctx.frames, 0).view_as(upstream), None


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
