"""The measured tolerance: how far rounding can move each result, and whether a candidate stays within that."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from fastexp.parity.arithmetic import Arithmetic, Shaken, Widened
from fastexp.parity.values import (
    DEFAULTS,
    Difference,
    Gap,
    Place,
    Role,
    Values,
    as_tensor,
    describe_worst,
    norm,
    rounding_size,
    split_like,
)
from fastexp.support.errors import listing

# What goes into the judgement of one call, and what comes out.

LARGE = 1 << 20
Rerun = Callable[[Arithmetic | None], Values]
Floats = dict[Place, tuple[Tensor, Tensor]]
"""The reference's tensor and the candidate's."""


@dataclass(frozen=True)
class Evidence:
    """What the two sides gave for one call, and the means to run each again from the same start."""

    expected: Values
    found: Values
    reference: Rerun
    candidate: Rerun
    dtype: torch.dtype
    """The least precise dtype among the inputs, the outputs and autocast."""
    precision: torch.dtype | None = None
    """A dtype whose rounding the candidate is allowed, though the reference is more precise."""
    floors: Mapping[Place, Tensor] = field(default_factory=dict)
    """Absolute rounding that a value carries besides its own, as an update carries that of the weights."""
    n_input_elements: int = 0
    is_random: bool = False
    has_equal_weights: bool = True

    @cached_property
    def is_large(self) -> bool:
        return is_large(self.expected.values())


def is_large(leaves: Iterable[object]) -> bool:
    """Return whether a call has so many results that reruns which can add little are left out."""
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_sparse) > LARGE


@dataclass
class Outcome:
    difference: Difference | None = None
    tie: Difference | None = None
    """A difference in gradients that is excused, since rounding flipped a choice between equal values."""
    resolution: dict[Role, float] = field(default_factory=dict)
    """By role, about the smallest relative error that would have failed. Only what was tested in full has one."""
    formulas_agree: bool = False
    """The two sides were also compared in float64."""
    precision: torch.dtype | None = None
    """The coarser dtype that was allowed for, if any."""
    changes_inputs: bool = False
    """Both sides modify their inputs."""
    has_result: bool = False
    """The reference gave something other than None, empty tensors and NaN."""
    is_exact: bool = True
    gaps: list[Gap] = field(default_factory=list)
    is_large: bool = False
    has_own_backward: bool = False
    """The candidate's graph has a backward function that is not one of torch's."""
    digest: int | None = None
    """Of the candidate's results, if they are large and were checked in full."""
    draws_on_gpu: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def has_open_noise(self) -> bool:
        """Whether a small difference was seen, and there was no way to tell whether it is rounding."""
        return any(gap.name == "noise" for gap in self.gaps)

    def essentials(self) -> "Outcome":
        """Return what counts of an extra call. Its resolution does not: its results may be pure noise."""
        return Outcome(self.difference, is_exact=self.is_exact, gaps=[gap for gap in self.gaps if gap.name == "noise"])

    def absorb(self, other: "Outcome") -> None:
        self.difference = self.difference or other.difference
        self.tie = self.tie or other.tie
        self.changes_inputs |= other.changes_inputs
        self.has_result |= other.has_result
        self.is_exact &= other.is_exact
        self.formulas_agree |= other.formulas_agree
        self.precision = self.precision or other.precision
        self.gaps += [gap for gap in other.gaps if gap not in self.gaps]
        self.notes += [note for note in other.notes if note not in self.notes]
        for role, resolution in other.resolution.items():
            self.resolution[role] = max(self.resolution.get(role, 0.0), resolution)


# The measured tolerance: how far rounding can move each element of one tensor, and whether a candidate stays within.
# docs/rounding.md gives the rule and the measurements behind its constants.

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
        """Return the standard deviation of each element."""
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
    """Return the rms and the largest error, each element's relative to its own size or that of its neighbours.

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
    """Return candidate - reference. Equal infinities and NaNs give 0, and unequal ones infinity."""
    gaps = _widened(candidate) - reference
    if not math.isfinite(gaps.sum()):
        is_equal = (candidate == reference) | (candidate.isnan() & reference.isnan())
        gaps.masked_fill_(is_equal, 0).nan_to_num_(torch.inf, torch.inf, -torch.inf)
    return gaps


def with_fills_of(reference: Tensor, other: Tensor) -> Tensor:
    """Return `other`, with the reference's values wherever those are a mask's fill, which may depend on the dtype."""
    ordinary = _ordinary(reference)
    return other if ordinary is reference else other.where(ordinary == reference, reference.to(other.dtype))


def _finite_gaps(other: Tensor, reference: Tensor) -> Tensor:
    wide = _widened(reference)
    return (other - wide).to(wide.dtype).nan_to_num_(0, 0, 0)


def _scale_error(gaps: Tensor, reference: Tensor) -> float:
    """Return the gaps' share along the reference, such as 0.01 if they were 1% of it."""
    total = float(_widened(reference).abs().sum())
    return float(reference.sign().to(gaps.dtype).mul_(gaps).sum()) / total if total else 0.0


def _ordinary(reference: Tensor) -> Tensor:
    """Return the tensor with zeros for a mask's fill: what is not finite, or large and far above the rest."""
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
    """Return the size below which a number may become zero. Kernels flush subnormals, except in float16."""
    limits = torch.finfo(dtype)
    return limits.tiny * limits.eps if limits.tiny > 1e-10 else limits.tiny


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


# The measured rule, step by step: measure the reference's noise, retry failures, and compare formulas in float64.
# docs/rounding.md explains each step.

SHAKEN_RUNS, SHAKEN_RUNS_IF_LARGE = (4, 4, 8), (1, 3, 4, 8)
"""More runs are added only while some tensor fails. Many elements show their noise in a single run."""
CLEAR_EXCESS = 8.0
"""Beyond this, float64 is asked before any more runs are made."""
BLIND = 0.05
"""A larger error than this is no pass on rounding alone."""
TIE_RUNS = 8
NEAR = 2.0
"""A rerun counts as the same computation if its outputs are within this many times the tolerance."""
MAX_APPEAL_EXCESS = 1000.0
WIDE_SHAKES = (4, -4, 16, -16)
"""In float64 only the inputs and weights move, and in one pattern, so by these multiples of float32's rounding."""
LESS_ACCURATE_EXCESS, LESS_ACCURATE_ERROR = 100.0, 1e-4
COARSE = 1e-4
"""Where rounding could hide a larger error than this, the formulas are compared in float64."""
FORMULA_NOISE = 2e-5
"""The share of the measured noise that two equal formulas are allowed in float64."""
WIDE_ROUNDING = 1e-11
VANISHED = 1e-6
NUDGE = 1e-9
MAX_WIDE_INPUT = 1 << 24
WIDE_BYTES_PER_ELEMENT = 80

Tensors = dict[Place, Tensor]


class Unavailable(Exception):
    """A side cannot be compared in float64. The message says why."""


class Measurement:
    """One application of the rule, to those `places` of a call that are allowed the same precision.

    Args:
        at_least: The relative rounding that the candidate is allowed, where that is more than the reference's.
    """

    def __init__(self, evidence: Evidence, floats: Floats, places: Collection[Place], at_least: float) -> None:
        self._evidence, self._at_least, self._places = evidence, at_least, list(places)
        # The outputs show whether another run computed the same thing, so their noise is always needed.
        self._floats = {place: pair for place, pair in floats.items() if place in places or place.role == "output"}
        self._outputs = [place for place in self._floats if place.role == "output"]
        self._noises: dict[Place, Noise] = {}
        self._deviations: dict[Place, Deviation] = {}
        gradients = (reference for place, (reference, _) in self._floats.items() if place.role == "gradient")
        self._largest_gradient = max(map(_rms, gradients), default=0.0)
        self._runs = count()
        self._coarsest = 0.0
        self._shakes_operations, self._shakes_inputs = True, False
        self._first: Tensors | None = None
        self._n_shaken, self._obstacle = 0, ""
        """The runs in which operations were shaken, and what the first other one raised."""
        self._wide: dict[str, tuple[Tensors, Widened]] = {}
        self._centres: Tensors = {}

    def judge(self) -> Outcome:
        self._start()
        failing = self._places
        for k, n_runs in enumerate(SHAKEN_RUNS_IF_LARGE if self._evidence.is_large else SHAKEN_RUNS):
            if failing:
                self._shake(n_runs)
                failing = self._failing(failing)
            if not k and (clear := self._with_another_formula(failing)):
                return self._rejection(clear)
        failing = failing and self._appeal_to_float64(failing)
        outcome = self._excuse(failing) if failing else Outcome()
        if self._obstacle and not self._n_shaken:
            outcome = self._unmeasured(outcome, failing)
        if outcome.difference or outcome.has_open_noise:
            return outcome

        if coarse := [place for place in self._places if place not in failing and self._could_hide_a_fault(place)]:
            try:
                outcome.absorb(self._compare_formulas(coarse))
            except Unavailable as reason:
                outcome.notes.append(f"The formulas were not compared in float64, since {reason}.")
                found = {place: self._deviations[place] for place in coarse if not self._is_negligible(place)}
                if blind := [str(place) for place, x in found.items() if x.gap > BLIND * x.size]:
                    words = f"{listing(blind, 4)}, where rounding could explain an error of over {BLIND:.0%}"
                    outcome.gaps.append(Gap(words, "rounding", "Check in a higher precision, or on a smaller case."))
        for place in self._places:
            if math.isfinite(resolution := self._deviations[place].resolution):
                outcome.absorb(Outcome(resolution={place.role: resolution}))
        return outcome

    def _unmeasured(self, outcome: Outcome, failing: list[Place]) -> Outcome:
        """Say that the noise of the reference's operations is not known. A small difference could then be rounding."""
        why = f"the reference's rounding could not be measured in its operations ({self._obstacle})"
        if not outcome.difference:
            outcome.notes.append(f"The tolerance is stricter than usual, since {why}.")
            return outcome
        errors = [self._deviations[place].error for place in failing if not self._is_negligible(place)]
        with suppress(Unavailable):
            if self._compare_formulas(failing).difference:
                return outcome
        if max(errors, default=0) > math.sqrt(self._coarsest):  # Rounding does not lose half of the digits.
            return outcome
        words = f"{failing[0]}, which is off by {self._deviations[failing[0]].error:.2g} of its norm, since {why}"
        return Outcome(gaps=[Gap(words, "noise", "Pass rtol, or check a smaller case.")])

    def _with_another_formula(self, failing: list[Place]) -> Place | None:
        """Return the first place that fails clearly, and in float64 too."""
        clear = [place for place in failing if self._deviations[place].excess > CLEAR_EXCESS]
        with suppress(Unavailable):
            if clear and (difference := self._compare_formulas(clear).difference):
                return next(place for place in clear if place == (difference.role, difference.path))
        return None

    def _could_hide_a_fault(self, place: Place) -> bool:
        found = self._deviations[place]
        if self._evidence.is_large and self._coarsest <= rounding_size(torch.float32):
            return found.gap > COARSE * found.size and not self._is_negligible(place)  # No fault exceeds what was seen.
        return found.resolution > COARSE

    def _is_negligible(self, place: Place) -> bool:
        """Return whether it is a gradient that holds only the others' rounding, as attention's key bias's does."""
        is_noise = place.role == "gradient" and math.isinf(self._deviations[place].resolution)
        return is_noise and max(map(_rms, self._floats[place])) <= rounding_size(torch.float32) * self._largest_gradient

    def _start(self) -> None:
        """Use a first shaken run to decide whether to shake operations or inputs, and find the coarsest rounding."""
        shaken = Shaken(0, self._at_least)
        self._first = self._try(self._evidence.reference, shaken)
        if self._first is None or not shaken.coarsest_size:
            self._shakes_operations, self._shakes_inputs = self._first is not None, True
            shaken = Shaken(0, self._at_least, operations=self._shakes_operations, inputs=True)
            self._first = self._try(self._evidence.reference, shaken)
        used = shaken.coarsest_size or rounding_size(self._evidence.dtype)
        for place, (reference, _) in self._floats.items():
            # A float64 result, such as a Python number, is no more precise than what it was computed from.
            size = max(used if reference.dtype == torch.float64 else rounding_size(reference.dtype), self._at_least)
            floor = self._evidence.floors.get(place, 0.0)
            if place.role == "gradient" and not reference.any():  # It holds rounding from the other gradients.
                floor = size * self._largest_gradient / 100
            self._noises[place] = Noise(reference, size, floor)
            self._coarsest = max(self._coarsest, used, size)

    def _shake(self, n_runs: int) -> None:
        for run in islice(self._runs, n_runs):
            shaken = Shaken(run, self._at_least, operations=self._shakes_operations, inputs=self._shakes_inputs)
            tensors, self._first = self._try(self._evidence.reference, shaken) if run else self._first, None
            while tensors:  # Each is freed before the next run.
                place, tensor = tensors.popitem()
                self._noises[place].add(tensor)
                del tensor

    def _try(self, rerun: Rerun, shaken: Shaken) -> Tensors | None:
        """Do a shaken run. Returns None if shaking makes the code raise, or changes a shape."""
        try:
            tensors = self._tensors(rerun(shaken))
        except Exception as error:
            self._obstacle = self._obstacle or f"{type(error).__name__}: {' '.join(str(error).split()):.120}"
            return None
        self._n_shaken += self._shakes_operations
        return tensors

    def _tensors(self, values: Values) -> Tensors:
        values, tensors = split_like(values, self._floats), {}
        for place, (reference, _) in self._floats.items():
            tensor = as_tensor(values.get(place))
            if tensor is None or tensor.shape != reference.shape:
                raise Unavailable(f"{place} changes its shape")
            tensors[place] = tensor.to(reference.device)
        return tensors

    def _failing(self, places: Iterable[Place]) -> list[Place]:
        for place in places:
            candidate = self._floats[place][1]
            self._deviations[place] = self._noises[place].test(candidate, self._coarsest, self._centres.get(place))
        return [place for place in places if self._deviations[place].excess > 1]

    def _appeal_to_float64(self, failing: list[Place]) -> list[Place]:
        # The reference may be the less accurate side. So the candidate may lie as far from the exact result.
        # Its gradients may be off by any amount, since a long sum can carry a value across a kink that no shake does.
        for place in failing:
            excess = self._deviations[place].excess
            if math.isinf(excess) or (excess > MAX_APPEAL_EXCESS and place.role != "gradient"):
                return failing
        try:
            exact = self._in_float64("reference")[0]
        except Unavailable:
            return failing
        as_given = dict(self._deviations)
        self._centres = {place: exact[place] for place in failing}
        failing = self._failing(failing)
        for place in failing:  # What the user is shown is the distance from the reference as it ran.
            self._deviations[place] = as_given[place]
            del self._centres[place]
        return failing

    def _rejection(self, place: Place) -> Outcome:
        (reference, candidate), worst = self._floats[place], self._deviations[place]
        badness = gaps_between(candidate, reference).div_(self._noises[place].sigma()).abs_()
        extent = f"off by {worst.error:.2g} of its norm, and " if math.isfinite(worst.error) else ""
        extent += f"{worst.excess:.2g} times what rounding explains" if worst.excess < 1e30 else "that is no rounding"
        return Outcome(describe_worst(place, reference, candidate, badness, extent))

    def _excuse(self, failing: list[Place]) -> Outcome:
        """Accept a tie or a small loss of accuracy if the sides agree in float64. Report any other failure."""
        rejection = self._rejection(failing[0])
        try:
            if all(map(self._is_a_rounded_zero, failing)):
                return Outcome(formulas_agree=True)
            if all(map(self._is_only_less_accurate, failing)):
                outcome = self._compare_formulas(failing)
                narrowed = self._wide["candidate"][1].requested - self._wide["reference"][1].requested
                if not outcome.difference and narrowed <= {torch.float32}:
                    outcome.notes.append(
                        f"The candidate has the reference's formula, but is less accurate: {rejection.difference}."
                    )
                    outcome.resolution = {failing[0].role: LESS_ACCURATE_ERROR}
                    return outcome
            if self._could_be_a_tie(failing) and not self._compare_formulas(failing, labels=failing).difference:
                return Outcome(tie=rejection.difference, formulas_agree=True)
        except Unavailable:
            pass
        return rejection

    def _is_a_rounded_zero(self, place: Place) -> bool:
        # An exact zero shows no noise. The candidate's value is rounding if it all but vanishes in float64.
        reference, candidate = self._floats[place]
        if reference.any() or not candidate.isfinite().all():
            return False
        if self._in_float64("reference")[0][place].any():  # It had underflowed.
            return False
        return norm(self._widen("candidate", Widened())[place]) <= VANISHED * norm(candidate)

    def _is_only_less_accurate(self, place: Place) -> bool:
        """Another order of additions can lose more digits in float32 than any shaking of the reference shows."""
        found = self._deviations[place]
        is_float32 = self._coarsest == rounding_size(torch.float32)
        return is_float32 and found.excess <= LESS_ACCURATE_EXCESS and found.error <= LESS_ACCURATE_ERROR

    def _could_be_a_tie(self, failing: list[Place]) -> bool:
        """Return whether the reference's gradients jump as far when its inputs are shaken, as at two equal maxima."""
        if any(place.role != "gradient" or math.isinf(self._deviations[place].excess) for place in failing):
            return False
        paths = [place.path for place in failing]
        for run in islice(self._runs, TIE_RUNS):
            shaken = Shaken(run, self._at_least, operations=self._shakes_operations, inputs=True, labels=paths)
            tensors = self._try(self._evidence.reference, shaken)
            # If the outputs jump too, shaking has changed the computation, as for code that tests `y == 1`.
            if tensors and all(self._distance(p, tensors, "reference").excess <= NEAR for p in self._outputs):
                for place in (place for place in tensors if place.role == "gradient"):
                    self._noises[place].add(tensors[place])
        return not self._failing(failing) or self._is_a_tie_in_float64(failing)

    def _is_a_tie_in_float64(self, failing: list[Place]) -> bool:
        """Ask the same of the exact result, since a reference whose sums are off lies near other kinks than that."""
        if self._coarsest != rounding_size(torch.float32):
            return False
        exact, paths = self._in_float64("reference")[0], [place.path for place in failing]
        theirs, ours = (sum(_finite_norm(self._floats[p][k] - exact[p]) for p in self._outputs) for k in (0, 1))
        if theirs <= 2 * ours:
            return False
        for place in failing:  # The earlier runs did not cross the kink, and would dilute those that do.
            self._noises[place] = Noise(self._floats[place][0], self._coarsest)
        for factor in WIDE_SHAKES:
            moved = self._widen("reference", Widened(factor * self._coarsest, paths))
            tensors = {p: (own + (moved[p] - exact[p])).to(own.dtype) for p, (own, _) in self._floats.items()}
            if all(self._distance(p, tensors, "reference").excess <= NEAR * abs(factor) for p in self._outputs):
                for place in failing:
                    self._noises[place].add(tensors[place])
        self._centres = {place: exact[place] for place in failing}
        return not self._failing(failing)

    def _compare_formulas(self, places: list[Place], labels: Collection[Place] = ()) -> Outcome:
        (exact, reference_run), (wide, candidate_run) = self._both_in_float64()
        unequal = [place for place in places if self._formula_test(place, exact, wide).excess > 1]
        if not unequal:
            return Outcome(formulas_agree=True)

        # An exact tie is the same in any precision, but goes away if the inputs move.
        paths = [place.path for place in labels or unequal]
        moved_exact, moved_wide = (self._widen(side, Widened(NUDGE, paths)) for side in ("reference", "candidate"))
        persisting = [place for place in unequal if self._formula_test(place, moved_exact, moved_wide).excess > 1]
        place = (persisting or unequal)[0]
        extent = f"off by {self._formula_test(place, exact, wide).error:.2g} of its norm"
        badness = gaps_between(wide[place], exact[place]).abs_()
        difference = describe_worst(place, exact[place], wide[place], badness, extent)

        if not persisting:
            is_continuous = all(self._formula_test(output, exact, moved_exact).excess <= 1 for output in self._outputs)
            if is_continuous and all(other.role == "gradient" for other in unequal):
                return Outcome(tie=difference, formulas_agree=True)
        elif reference_run.constants != candidate_run.constants or not self._evidence.has_equal_weights:
            raise Unavailable("the sides hold other constants or weights, whose rounding would remain")
        elif self._could_be_rounding(place, exact, wide):
            for other in (*self._outputs, place):  # Code that rounds internally ignores so small a nudge.
                expected, found = moved_exact[other] - exact[other], moved_wide[other] - wide[other]
                in_float64 = 1e-14 / self._coarsest * norm(self._noises[other].sigma())
                # Another formula responds otherwise too, but only in proportion to how far off it is.
                by_formula = 20 * NUDGE * _finite_norm(wide[other] - exact[other])
                if _finite_norm(found - expected) > max(0.1 * _finite_norm(expected), by_formula) + in_float64:
                    raise Unavailable("a side rounds to a lower precision outside torch")
        sentence = f"the candidate has another formula, within rounding as given. In float64, {difference}"
        return Outcome(difference.reworded(sentence, "formula"))

    def _formula_test(self, place: Place, exact: Tensors, wide: Tensors) -> Deviation:
        """Test whether the float64 results agree as closely as two float32 results would."""
        size = rounding_size(torch.float32)
        # Float64 rounds too, and cancellation leaves that in elements that are far smaller than the rest.
        floor = FORMULA_NOISE * self._noises[place].sigma().double() + WIDE_ROUNDING * _rms(exact[place])
        sigma = Noise(exact[place], size, floor).sigma()
        return deviation(exact[place], wide[place], sigma, 0.75 * size)

    def _could_be_rounding(self, place: Place, exact: Tensors, wide: Tensors) -> bool:
        own_error = _finite_norm(gaps_between(self._floats[place][0], exact[place]))
        rtol = max(DEFAULTS[torch.float32].rtol or 0.0, self._coarsest)
        return norm(gaps_between(wide[place], exact[place])) <= 4 * max(rtol * _finite_norm(exact[place]), own_error)

    def _in_float64(self, side: str, *, as_given: bool = True) -> tuple[Tensors, Widened]:
        # The side's results in float64. With `as_given`, they must be its results as given, up to rounding.
        if side not in self._wide:
            self._wide[side] = self._widen(side, arithmetic := Widened()), arithmetic
        if not as_given:
            return self._wide[side]
        for place in self._outputs or self._floats:
            moved = self._distance(place, self._wide[side][0], side)
            if moved.excess > NEAR and (moved.error > 1e-3 or self._evidence.is_random):
                raise Unavailable(f"the {side} gives a different result in float64")
        return self._wide[side]

    def _both_in_float64(self) -> list[tuple[Tensors, Widened]]:
        """Random code may draw other numbers in float64. It can still be compared if both sides draw the same."""
        if self._evidence.is_random:
            both = [self._in_float64(side, as_given=False) for side in ("reference", "candidate")]
            (exact, _), (wide, _) = both
            if all(
                norm(gaps_between(wide[p], exact[p])) <= self._coarsest * _finite_norm(exact[p]) for p in self._outputs
            ):
                return both
        return [self._in_float64(side) for side in ("reference", "candidate")]

    def _distance(self, place: Place, tensors: Tensors, side: str) -> Deviation:
        """Measure how far `tensors` are from the side's original result."""
        return deviation(
            self._floats[place][side == "candidate"], tensors[place], self._noises[place].sigma(), math.inf
        )

    def _widen(self, side: str, arithmetic: Widened) -> Tensors:
        n_bytes = WIDE_BYTES_PER_ELEMENT * sum(reference.numel() for reference, _ in self._floats.values())
        if self._evidence.n_input_elements > MAX_WIDE_INPUT or n_bytes > psutil.virtual_memory().available:
            raise Unavailable("that would take too much memory; add a smaller case")
        try:
            tensors = self._tensors(getattr(self._evidence, side)(arithmetic))
        except Exception as error:
            raise Unavailable(f"the {side} raises a {type(error).__name__} in float64") from error
        return {place: with_fills_of(self._floats[place][0], tensor.double()) for place, tensor in tensors.items()}


def _rms(tensor: Tensor) -> float:
    size = _finite_norm(tensor) / math.sqrt(max(tensor.numel(), 1))
    return size if math.isfinite(size) else 0.0


def _finite_norm(tensor: Tensor) -> float:
    """Return the norm of the finite elements, since an infinite one must not excuse an error in the others."""
    size = norm(tensor)
    return size if math.isfinite(size) else norm(tensor.nan_to_num(0, 0, 0))
