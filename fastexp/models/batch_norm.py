"""Batch norm and the elementwise steps that follow it in the audio models, as one implementation pair."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.operators import Operator
from fastexp.models.fused import has_kernels

NO_POOL = (1, 1)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
DRAW_RANGE = 1 << 24
MAX_ITEM_ELEMENTS = 1 << 31  # The kernel's indices are int32.


def norm_relu(
    maps: Tensor,
    norm: Any,
    *,
    fused: bool,
    pool: tuple[int, int] = NO_POOL,
    shortcut: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Normalise (B, C, H, W) maps. Then add the shortcut or max-pool, and apply ReLU and dropout."""
    kept = None
    if dropout and maps.is_cpu:  # There, integers are drawn several times as fast as `bernoulli_`'s masks.
        draws = torch.randint(DRAW_RANGE, maps.permute(0, 2, 3, 1).shape, dtype=torch.int32, device="cpu")
        kept = draws.permute(0, 3, 1, 2) >= round(dropout * DRAW_RANGE)
    if fused and can_fuse(maps, norm) and maps.shape[2] >= pool[0] and maps.shape[3] >= pool[1]:
        # The kernel reads (B, H, W, C) maps twice in each direction, and keeps none of the steps between.
        values, shortcut, kept = (None if x is None else x.permute(0, 2, 3, 1) for x in (maps, shortcut, kept))
        results = NORM_RELU(values, norm.weight, norm.bias, shortcut, kept, *pool, 1 / (1 - dropout), norm.eps)
        track(norm, results[1], maps.numel() // maps.shape[1])
        output: Tensor = results[0]
        return output.permute(0, 3, 1, 2)
    maps = norm(maps) if shortcut is None else norm(maps) + shortcut
    maps = (maps if pool == NO_POOL else F.max_pool2d(maps, pool)).relu_()  # ReLU is cheaper after the pooling.
    if kept is not None:
        return maps * kept.to(maps.dtype).div_(1 - dropout)
    return F.dropout(maps, dropout) if dropout else maps


def can_fuse(maps: Tensor, norm: Any) -> bool:
    """Return whether the layer is a batch norm as the models build it, in training, with a batch that it accepts."""
    if type(norm) not in NORMS or not norm.training or norm.momentum is None or not norm.track_running_stats:
        return False
    return has_kernels(maps) and maps.shape[1] < maps.numel() < len(maps) * MAX_ITEM_ELEMENTS


def track(norm: Any, moments: Tensor, n_values: int) -> None:
    """Update the running statistics with a kernel's (2, C) mean and variance of so many values."""
    norm.running_mean.lerp_(moments[0], norm.momentum)
    norm.running_var.lerp_(moments[1] * (n_values / (n_values - 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)
    norm.fused_with = "numba"


def _in_numba() -> Any:
    return import_module("fastexp.models.batch_norm_numba")


def _fake(maps: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    (n, height, width, n_channels), pool = maps.shape, arguments[4:6]
    output = maps.new_empty(n, height // pool[0], width // pool[1], n_channels)
    chosen = maps.new_empty(0 if pool == NO_POOL else n, *output.shape[1:])
    return output, maps.new_empty(2, n_channels), chosen, torch.empty_like(chosen, dtype=torch.int32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    maps, weight, _, shortcut, _, _, _, *settings = inputs
    ctx.settings = *settings, shortcut is not None
    ctx.save_for_backward(maps, weight, *output)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    *gradients, of_shortcut = GRADIENTS(upstream, *ctx.saved_tensors, *ctx.settings)
    return *gradients, of_shortcut if ctx.settings[-1] else None


def _fake_gradients(upstream: Tensor, maps: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    shapes = maps.shape, weight.shape, weight.shape, maps.shape if arguments[-1] else (0, *maps.shape[1:])
    return tuple(maps.new_empty(shape) for shape in shapes)


GRADIENTS = Operator(
    "norm_relu_backward",
    "(Tensor upstream, Tensor maps, Tensor weight, Tensor output, Tensor moments, Tensor chosen, Tensor places,"
    " float gain, float eps, bool has_shortcut) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _in_numba().differentiate(*arguments),
    _fake_gradients,
)
NORM_RELU = Operator(
    "norm_relu",
    "(Tensor maps, Tensor weight, Tensor bias, Tensor? shortcut, Tensor? kept, int pool_height, int pool_width,"
    " float gain, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _in_numba().activate(*arguments),
    _fake,
    _keep,
    _differentiate,
)
