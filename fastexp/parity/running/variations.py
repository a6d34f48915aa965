"""Other values for the same call, within the shapes, strides and ranges that the user gave."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.running.arithmetic import NOISE_PERIOD, is_label, nudged
from fastexp.parity.running.calls import Call, detached, fresh_copy, named_inputs
from fastexp.parity.tolerance import rounding_size

MAX_VARIED = 8


def variable_inputs(call: Call, *, masks: bool = False) -> list[str]:
    """The paths of the inputs that can take other values: floats that are no labels, or else ids.

    Offsets and positions keep theirs, since a kernel may rely on their order. So do boolean masks, unless asked for.
    """
    tensors = {path: tensor for path, leaf in named_inputs(call).items() if (tensor := _memory(leaf)) is not None}
    floats = [path for path, tensor in tensors.items() if tensor.is_floating_point() and not is_label(tensor)]
    paths = floats or [path for path, tensor in tensors.items() if _holds_ids(tensor)]
    if masks:
        paths += [path for path, tensor in tensors.items() if tensor.dtype == torch.bool and tensor.numel() >= 8]
    return paths[:MAX_VARIED]


def changes(call: Call, paths: list[str], factor: float) -> Iterator[str]:
    """Change the call's inputs in place, step by step: a middle part of each, and then all of it. Yields the paths."""
    inputs = named_inputs(call)
    for path in paths:
        tensor = _memory(inputs[path])
        assert tensor is not None
        for part in (slice(tensor.numel() // 3 + 1, -1), slice(None)):
            flat = tensor.flatten().clone()
            if tensor.is_floating_point():  # Scaling keeps zeros, signs and order.
                flat[part] = _within_range(factor * flat[part], flat[part], tensor)
            else:
                flat[part] = flat[part].roll(1)
            tensor.copy_(flat.view(tensor.shape))
            yield path


def changed(call: Call) -> Call:
    """A copy with all its variable inputs changed."""
    other = detached(fresh_copy(call))
    list(changes(other, variable_inputs(other), 0.9))
    return other


def slightly_changed(call: Call, paths: list[str], seed: int) -> Call:
    """A copy that takes as long to compute, but that no cache has seen."""
    other, chance = detached(fresh_copy(call)), random.Random(seed)
    inputs = named_inputs(other)
    for path in paths:
        tensor = _memory(inputs[path])
        assert tensor is not None
        if tensor.is_floating_point():
            size = max(torch.finfo(tensor.dtype).eps * 2, rounding_size(torch.float64))
            tensor.copy_(_within_range(nudged(tensor, size, chance.randrange(NOISE_PERIOD)), tensor, tensor))
        else:
            flat, places = tensor.flatten().clone(), chance.sample(range(tensor.numel()), min(tensor.numel(), 8))
            flat[places] = flat[places].roll(1)
            tensor.copy_(flat.view(tensor.shape))
    return other


def _within_range(moved: Tensor, before: Tensor, whole: Tensor) -> Tensor:
    """The moved values, clamped to the range of the `whole` input. What was not finite stays as it was."""
    low, high = whole.aminmax()
    if (high - low).isfinite():
        return moved.clamp_(low, high)
    return moved.clamp_(*whole.nan_to_num(0).aminmax()).where(before.isfinite(), before)


def _memory(leaf: Any) -> Tensor | None:
    """Return a writable tensor view of the leaf, or None if there is none or its elements share memory."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "if" and leaf.dtype.isnative and leaf.itemsize <= 8:
        leaf = torch.from_numpy(leaf) if leaf.flags.writeable and min(leaf.strides, default=1) > 0 else None
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested or leaf.numel() < 2:
        return None
    is_real = leaf.itemsize > 1 if leaf.is_floating_point() else not (leaf.is_complex() or leaf.is_quantized)
    return leaf.detach() if is_real and 0 not in leaf.stride() else None


def _holds_ids(tensor: Tensor) -> bool:
    if tensor.dtype not in (torch.int64, torch.int32, torch.int16, torch.uint8) and not tensor.is_floating_point():
        return False
    is_sorted = bool((tensor[..., 1:] >= tensor[..., :-1]).all()) and tensor.shape[-1] > 1
    return not is_sorted and len(tensor.flatten()[:4096].unique()) > 2
