"""A small convolutional encoder of audio clips."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.models.batch_norm import can_fuse, track
from fastexp.models.fused import FusedModel, are_hooked, is_transformed
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_range

KERNEL = 5


class ClipEncoder(FusedModel):
    """Embeds log-mel clips with convolutions over time, mean and max pooling, and a linear layer.

    In evaluation, neither padding nor the rest of the batch changes a clip's embedding.

    Args:
        n_mels: The number of mel bands in the input.
        widths: The output channels of each convolution. All but the first have stride 2.
        embedding_dim: The size of an embedding.
        normalize: Whether to scale the embeddings to unit norm.
        batch_norm: Whether batch normalization follows each convolution.
        impl: "optimized" trains on the CPU without the padding, and with fused kernels. Both sides have the same
            `state_dict`, and agree up to rounding.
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
        if lengths.is_cpu and not (torch.compiler.is_compiling() or is_transformed()):
            are_possible = (lengths >= 1) & (lengths <= features.shape[1])
            torch._assert_async(are_possible.all(), f"lengths must be from 1 to the {features.shape[1]} frames.")
        layers: Any = self.layers
        n_frames = [_halved(features.shape[1], k) for k in range(len(layers))]
        is_hooked = are_hooked(*self.layers.modules())
        fits = len(features) * n_frames[-1] > 1 and all(can_fuse(features, norm) for _, norm, _ in layers)
        fits = fits and lengths.shape == features.shape[:1]  # The kernels do not check their indices.
        if self.is_fused and fits and not is_hooked and not torch.compiler.is_compiling():
            totals, peaks = self._without_padding(features, lengths, n_frames).unbind(1)
        else:
            states = features.where(_is_real(lengths, n_frames[0], 0), 0)
            for k, (convolution, norm, relu) in enumerate(layers):
                if is_hooked:
                    states = relu(norm(convolution(states.mT))).mT
                else:
                    maps = _convolved(convolution, states)
                    states = relu(norm(maps.flatten(0, 1))).view_as(maps)
                states = states * _is_real(lengths, n_frames[k], k)
            totals, peaks = states.sum(1), states.amax(1)
        embeddings: Tensor = self.output(torch.cat([totals / _halved(lengths, len(layers) - 1)[:, None], peaks], 1))
        return F.normalize(embeddings.to(features.dtype)) if self.normalize else embeddings

    def _without_padding(self, features: Tensor, lengths: Tensor, n_frames: list[int]) -> Tensor:
        """Convolve the clips end to end, with just enough zeros between them. Return (B, 2, C) sums and maxima."""
        from fastexp.models.clip_encoder_numba import Join, NormReLU, Pool, lay_out  # A GPU run need not load numba.

        layers: Any = self.layers
        spans, n_rows = lay_out(lengths, n_frames, KERNEL // 2)
        states = Join.apply(features, spans[0], n_rows)
        for k, (convolution, norm, _) in enumerate(layers):
            maps, n_values = _convolved(convolution, states), len(features) * n_frames[k]
            states, moments = NormReLU.apply(maps, norm.weight, norm.bias, spans[k], n_values, norm.eps)
            track(norm, moments, n_values)
        pooled: Tensor = Pool.apply(states, spans[-1])
        return pooled


def _convolved(layer: nn.Conv1d, states: Tensor) -> Tensor:
    """Convolve (B, frames, channels) as 2-D maps, which may have their channels last. `Conv1d` would copy them."""
    maps = states[:, None].permute(0, 3, 1, 2)
    maps = F.conv2d(maps, layer.weight[:, :, None], layer.bias, (1, *layer.stride), (0, KERNEL // 2))
    return maps.permute(0, 2, 3, 1).squeeze(1)


def _halved(lengths: Any, n_times: int) -> Any:
    return (lengths + (1 << n_times) - 1) // (1 << n_times)


def _is_real(lengths: Tensor, n_frames: int, n_halvings: int) -> Tensor:
    return torch.arange(n_frames, device=lengths.device).lt(_halved(lengths, n_halvings)[:, None])[..., None]
