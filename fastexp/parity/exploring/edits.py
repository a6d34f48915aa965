"""Editing one tensor: its sizes, its values or its memory layout. An edit keeps what code is likely to rely on."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fastexp.parity.running.arithmetic import FILLS_FROM, is_label

Edit = Callable[[Tensor], Tensor]
Sizes = Mapping[int, int]
"""The new size of each old one."""

NORMALISERS: tuple[Edit, ...] = (
    lambda x: x / x.sum(-1, keepdim=True),
    lambda x: x / x.norm(dim=-1, keepdim=True),
    lambda x: x.log_softmax(-1),
)
"""Rows may be probabilities, unit vectors or log-probabilities."""


def is_data(tensor: Tensor) -> bool:
    """Floats that may take any value, unlike labels and masks."""
    return tensor.is_floating_point() and bool(tensor.numel()) and not is_label(tensor)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def normaliser(tensor: Tensor) -> Edit | None:
    """The one that leaves the tensor as it is, if any does."""
    if not is_data(tensor) or not tensor.ndim or tensor.shape[-1] < 2:
        return None
    wide, tolerance = tensor.double(), max(4 * torch.finfo(tensor.dtype).eps, 1e-5)
    return next((edit for edit in NORMALISERS if torch.allclose(edit(wide), wide, tolerance, tolerance)), None)


def resized(tensor: Tensor, sizes: Sizes, generator: torch.Generator) -> Tensor:
    """Cut off or stretched, which keeps order and leaves padding at the end."""
    normalise, mixes = normaliser(tensor), is_data(tensor)
    for axis, old in enumerate(tensor.shape):
        new = sizes.get(old, old)
        if new < old:
            tensor = tensor.narrow(axis, 0, new)
        elif new > old and (old > 1 or axis == 0):  # Other axes of size 1 are there to broadcast.
            places = torch.arange(new, device=tensor.device) * old // new
            tensor = tensor.index_select(axis, places)
            tensor = _without_repeats(tensor, axis, places, generator) if mixes else tensor
    return (normalise(tensor) if normalise else tensor).contiguous()


def _without_repeats(tensor: Tensor, axis: int, places: Tensor, generator: torch.Generator) -> Tensor:
    """Move each repeated slice towards other values of the tensor, since ties are a case of their own."""
    flat = tensor.flatten()
    others = flat[torch.randperm(len(flat), generator=generator)].view(tensor.shape)
    mixed = tensor.lerp(others, torch.rand(tensor.shape, generator=generator).to(tensor))
    is_repeat = (places.diff(prepend=places.new_tensor([-1])) == 0).view(-1, *[1] * (tensor.ndim - axis - 1))
    return mixed.where(is_repeat & (tensor.abs() < FILLS_FROM) & (others.abs() < FILLS_FROM), tensor)


def within_sizes(tensor: Tensor, original: Tensor, sizes: Sizes, all_sizes: list[int]) -> Tensor:
    """Keep lengths and ids valid for the size that bounds them most closely. Negative values are padding."""
    if not is_integer(tensor) or not tensor.numel() or (highest := int(original.max())) < 2:
        return tensor
    if highest in sizes:  # Lengths or offsets, of which the largest is the size.
        return ((tensor.long() * sizes[highest] + highest - 1) // highest).to(tensor.dtype).where(tensor >= 0, tensor)
    bound = min((size for size in all_sizes if size > highest), default=0)
    if not 0 < sizes.get(bound, bound) <= highest:
        return tensor
    lowest = min(int(original[original >= 0].min()), 1, sizes[bound] - 1)
    return tensor.where(tensor < sizes[bound], lowest + tensor % (sizes[bound] - lowest))


def scaled(factor: float) -> Edit:
    def scale(tensor: Tensor) -> Tensor:
        if not is_data(tensor) or normaliser(tensor):
            return tensor
        return (tensor * factor).where(tensor.abs() < FILLS_FROM, tensor)

    return scale


def with_equal_rows(tensor: Tensor) -> Tensor:
    if not tensor.ndim or len(tensor) < 2 or _is_ascending(tensor):
        return tensor
    return tensor[torch.arange(len(tensor)) // 2 * 2]


def with_one_row(tensor: Tensor) -> Tensor:
    return tensor[torch.zeros(len(tensor), dtype=torch.long)] if tensor.ndim and is_data(tensor) else tensor


def with_rows_by_label(labels: list[int]) -> Edit:
    firsts = torch.tensor([labels.index(label) for label in labels])
    return lambda tensor: tensor[firsts] if tensor.shape[:1] == firsts.shape and is_data(tensor) else tensor


def with_both_signs(tensor: Tensor) -> Tensor:
    """Every second element changes its sign."""
    if not is_data(tensor) or normaliser(tensor):
        return tensor
    is_even = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 2 == 0
    return tensor.where(is_even | (tensor.abs() >= FILLS_FROM), -tensor)


def with_equal_values(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2 or tensor.dtype == torch.bool or _is_ascending(tensor):
        return tensor
    normalise, paired = normaliser(tensor), tensor[..., torch.arange(tensor.shape[-1]) // 2 * 2]
    return normalise(paired) if normalise else paired


def padded(fill: float | None, *, whole_row: bool) -> Edit:
    """Pad the end of the first row, or all of it. None is the tensor's own padding, or else zero."""

    def pad(tensor: Tensor) -> Tensor:
        if not tensor.ndim or not tensor.numel() or normaliser(tensor) or _is_ascending(tensor):
            return tensor
        if fill is not None and not (is_integer(tensor) and tensor.dtype.is_signed):
            return tensor
        result = tensor.clone()
        row = result[0] if tensor.ndim > 1 else result
        row[0 if whole_row and tensor.ndim > 1 else -(-len(row) // 2) :] = _padding_of(tensor) if fill is None else fill
        return result

    return pad


def _padding_of(tensor: Tensor) -> float:
    """A value that ends rows more often than it starts them, and does so in runs."""
    if is_integer(tensor) and tensor.min() < 0:
        return tensor.min().item()
    if is_data(tensor) or tensor.ndim != 2 or tensor.shape[1] < 2 or tensor.is_complex():
        return 0
    ends = tensor[:, -1][(tensor[:, -1] == tensor[:, -2]) & (tensor[:, -1] != tensor[:, 0])]
    return ends[0].item() if len(ends) else 0


def _is_ascending(tensor: Tensor) -> bool:
    """Offsets and positions, whose order a kernel may rely on."""
    return is_integer(tensor) and tensor.shape[-1] > 2 and bool((tensor[..., 1:] > tensor[..., :-1]).all())


def transposed(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def every_second(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, _other_values(tensor)], -1)[..., 0] if tensor.ndim else tensor


def sliced(tensor: Tensor) -> Tensor:
    """From rows that are one element longer, so that it is not aligned either."""
    return torch.cat([_other_values(tensor)[..., :1], tensor], -1)[..., 1:] if tensor.ndim else tensor


def _other_values(tensor: Tensor) -> Tensor:
    """For the gaps of a view. They are valid too, so that code which reads them is wrong, but does not crash."""
    return tensor.flatten().flip(0).view(tensor.shape)


def rounded(digits: int) -> Edit:
    """To so many digits of the tensor's typical size, for a test that people read."""

    def round_off(tensor: Tensor) -> Tensor:
        if not is_data(tensor) or normaliser(tensor) or not 0 < (size := float(tensor.abs().median())) < math.inf:
            return tensor
        return tensor.double().round(decimals=digits - 1 - math.floor(math.log10(size))).to(tensor.dtype)

    return round_off
