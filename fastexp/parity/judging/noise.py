"""The measured tolerance: how far rounding can move each element of one tensor, and whether a candidate stays within.

docs/rounding.md gives the rule and the measurements behind its constants.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastexp.parity.values import norm

RMS_LIMIT, WORST_LIMIT = 2.0, 20.0
"""In standard deviations of the noise: for a tensor as a whole, and for any one element."""
ONLY_NOISE_FACTOR = 8.0
"""Both limits grow by this for a tensor that is zero in theory, such as the gradient of a bias before a batch norm."""
MIN_LINE = 16
MIN_FOR_SCALE_TEST = 1024
FILL_RATIO = 1000.0
BLOCK = 1 << 20
"""A tensor of more elements is tested block by block, which bounds the memory."""


class Deviation(NamedTuple):
    excess: float
    """The largest of the tests' statistics over its limit. Up to 1 passes."""
    size: float
    """The norm of the reference."""
    gap: float
    """The norm of the difference."""
    allowed: float
    """About the largest such norm that would have passed."""

    @property
    def error(self) -> float:
        return self.gap / self.size if self.size else math.inf

    @property
    def resolution(self) -> float:
        """About the smallest relative error that would have failed. Infinite if the tensor is only noise."""
        return self.allowed / self.size if self.allowed < self.size else math.inf


class Noise:
    """The scatter of one tensor over shaken runs of the reference.

    Args:
        size: The relative rounding of the tensor itself.
        floor: Absolute noise that the shaken runs cannot show.
    """

    def __init__(self, reference: Tensor, size: float, floor: Tensor | float = 0.0) -> None:
        self._reference = reference
        parts = zip(_blocks(reference), _blocks(_expanded(floor, reference)), strict=True)
        self._blocks = [_NoiseOfBlock(block, size, own_floor) for block, own_floor in parts]

    def add(self, shaken: Tensor) -> None:
        for block, part in zip(self._blocks, _blocks(shaken), strict=True):
            block.add(part)

    def sigma(self) -> Tensor:
        """The standard deviation of each element."""
        first, *others = (block.sigma() for block in self._blocks)
        return torch.cat([first, *others], _longest_axis(self._reference)) if others else first

    def test(self, candidate: Tensor, coarsest_size: float, exact: Tensor | None = None) -> Deviation:
        """Test the candidate against the reference, or against the `exact` result in its place."""
        centres = _blocks(exact) if exact is not None else [None] * len(self._blocks)
        parts = zip(self._blocks, _blocks(candidate), centres, strict=True)
        excesses, *norms = zip(*(block.test(part, coarsest_size, centre) for block, part, centre in parts), strict=True)
        return Deviation(max(excesses), *(math.hypot(*of_blocks) for of_blocks in norms))


class _NoiseOfBlock:
    def __init__(self, reference: Tensor, size: float, floor: Tensor) -> None:
        self._reference, self._size, self._floor = reference, size, floor
        self._scale_errors: list[float] = []
        # The root of the sum of squares. Eight bits of it are plenty, in half the memory.
        self._scatter = torch.zeros_like(reference, dtype=torch.bfloat16 if reference.itemsize < 8 else torch.float64)

    def add(self, shaken: Tensor) -> None:
        gaps = _finite_gaps(shaken, self._reference)
        self._scale_errors.append(_scale_error(gaps, _ordinary(self._reference)))
        self._scatter.copy_(gaps.hypot_(self._scatter))

    def sigma(self, exact: Tensor | None = None) -> Tensor:
        """Return each element's noise, which is at least the reference's distance from `exact`, if that is given."""
        sigma = _widened(self._reference).abs().nan_to_num_(0, 0, 0).mul_(self._size / 2).add_(self._floor)
        sigma.hypot_(self._scatter / math.sqrt(max(len(self._scale_errors), 1)))
        if exact is not None:
            torch.maximum(sigma, _finite_gaps(exact, self._reference).abs_(), out=sigma)
        return smoothed(sigma, self._reference).clamp_(min=_underflow(self._reference.dtype))

    def test(self, candidate: Tensor, coarsest_size: float, exact: Tensor | None) -> Deviation:
        scale_noise = math.hypot(*self._scale_errors) / math.sqrt(max(len(self._scale_errors), 1))
        if exact is not None:
            own_error = _scale_error(_finite_gaps(exact, self._reference), _ordinary(self._reference))
            scale_noise = max(scale_noise, abs(own_error))
        centre = self._reference if exact is None else exact
        return deviation(centre, candidate, self.sigma(exact), 0.75 * coarsest_size, scale_noise)


def deviation(
    reference: Tensor, candidate: Tensor, sigma: Tensor, scale_limit: float, scale_noise: float = 0.0
) -> Deviation:
    """Three tests: of the tensor as a whole, of its worst element, and of a common factor on all elements."""
    signal = _ordinary(reference).to(sigma.dtype)
    unit = _largest(signal) or 1.0  # Squares of tiny values would underflow.
    size, noise = unit * norm(signal / unit), unit * norm(signal.sign().mul_(sigma).div_(unit))
    leniency = ONLY_NOISE_FACTOR if size < 2 * noise else 1.0
    n = max(int(reference.count_nonzero()), int(candidate.count_nonzero()), 1)
    rms_limit = leniency * RMS_LIMIT * (1 + 3 / math.sqrt(n))

    gaps = gaps_between(candidate, reference).to(sigma.dtype)
    gap, scale_excess = unit * norm(gaps / unit), 0.0
    if n >= MIN_FOR_SCALE_TEST and size and math.isfinite(gap):
        by_chance = noise / float(signal.abs().sum())
        scale_excess = abs(_scale_error(gaps, signal)) / (leniency * (scale_limit + 4 * max(scale_noise, by_chance)))
    z = gaps.div_(sigma).abs_()
    excess = max(norm(z) / math.sqrt(n) / rms_limit, float(z.max()) / (leniency * WORST_LIMIT), scale_excess)
    return Deviation(excess, size, gap, rms_limit * noise)


def relative_errors(
    reference: Tensor, candidate: Tensor, floor: Tensor | None = None, *, by_lines: bool = True
) -> tuple[float, float]:
    """The rms and the largest error, each element's relative to its own size or that of its neighbours.

    Args:
        by_lines: If false, an element's neighbours are the whole tensor, which is quicker.
    """
    rms = worst = 0.0
    for k, (expected, found) in enumerate(zip(_blocks(reference), _blocks(candidate), strict=True)):
        sizes, n = _widened(expected).abs(), max(int(expected.count_nonzero()), 1)
        if not by_lines and 1e-15 < float(sizes.max()) < FILL_RATIO:
            sizes.clamp_(min=norm(sizes) / math.sqrt(n))
        else:
            sizes = smoothed(sizes.nan_to_num_(0, 0, 0), expected).clamp_(min=torch.finfo(sizes.dtype).tiny)
        if floor is not None:
            sizes.add_(_blocks(floor)[k])
        errors = gaps_between(found, expected).div_(sizes).abs_()
        rms, worst = max(rms, norm(errors) / math.sqrt(n)), max(worst, float(errors.max()))
    return rms, worst


def smoothed(sizes: Tensor, reference: Tensor) -> Tensor:
    """Clamp each size from below, in place, at the smallest rms among the whole tensor and its lines along each axis.

    An element that happens to lie near zero still carries its neighbours' rounding, while a column that is small
    throughout is held to its own scale. Zeros and a mask's fill count as no neighbours.
    """
    squares = _ordinary(reference).sign().to(sizes.dtype).mul_(sizes).abs_()
    unit = float(squares.max())
    if not 0 < unit < math.inf:
        return sizes
    squares.div_(unit).square_()
    counted = squares.sign()
    level = squares.sum() / counted.sum()
    if sizes.numel() < MIN_LINE:  # A few numbers may be unrelated, so only exact zeros borrow from the others.
        return sizes.where(reference != 0, sizes.maximum(level.sqrt() * unit))
    for axis, length in enumerate(sizes.shape):
        if MIN_LINE <= length < sizes.numel():
            level = level.fmin(squares.sum(axis, keepdim=True) / counted.sum(axis, keepdim=True))  # NaN is passed over.
    return torch.maximum(sizes, level.sqrt_().mul_(unit), out=sizes)


def gaps_between(candidate: Tensor, reference: Tensor) -> Tensor:
    """candidate - reference. Equal infinities and NaNs give 0, and unequal ones infinity."""
    gaps = _widened(candidate) - reference
    if not math.isfinite(gaps.sum()):
        is_equal = (candidate == reference) | (candidate.isnan() & reference.isnan())
        gaps.masked_fill_(is_equal, 0).nan_to_num_(torch.inf, torch.inf, -torch.inf)
    return gaps


def with_fills_of(reference: Tensor, other: Tensor) -> Tensor:
    """`other`, with the reference's values wherever those are a mask's fill, which often depends on the dtype."""
    ordinary = _ordinary(reference)
    return other if ordinary is reference else other.where(ordinary == reference, reference.to(other.dtype))


def _finite_gaps(other: Tensor, reference: Tensor) -> Tensor:
    wide = _widened(reference)
    return (other - wide).to(wide.dtype).nan_to_num_(0, 0, 0)


def _scale_error(gaps: Tensor, reference: Tensor) -> float:
    """If the gaps were 1% of the reference, this would be 0.01."""
    total = float(_widened(reference).abs().sum())
    return float(reference.sign().to(gaps.dtype).mul_(gaps).sum()) / total if total else 0.0


def _ordinary(reference: Tensor) -> Tensor:
    """The tensor with zeros for a mask's fill: whatever is not finite, or is large and far above the small elements."""
    if _largest(reference) < FILL_RATIO:
        return reference
    sample = reference.flatten()[:: reference.numel() // 4096 | 1].abs()
    sample = sample[(sample > 0) & sample.isfinite()]
    small = float(sample.kthvalue(len(sample) // 100 + 1).values) if len(sample) else math.inf
    return reference.where(reference.abs() < FILL_RATIO * max(small, 1), 0)


def _largest(tensor: Tensor) -> float:
    low, high = map(float, tensor.aminmax())
    return max(high, -low)


def _blocks(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.numel() <= BLOCK:
        return [tensor]
    return tensor.chunk(-(-tensor.numel() // BLOCK), _longest_axis(tensor))


def _longest_axis(tensor: Tensor) -> int:
    return tensor.shape.index(max(tensor.shape))


def _expanded(value: Tensor | float, like: Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=_widened(like.new_empty(0)).dtype, device=like.device).expand(like.shape)


def _underflow(dtype: torch.dtype) -> float:
    """Kernels may flush subnormal numbers to zero, except in float16, whose range needs them."""
    limits = torch.finfo(dtype)
    return limits.tiny * limits.eps if limits.tiny > 1e-10 else limits.tiny


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()
