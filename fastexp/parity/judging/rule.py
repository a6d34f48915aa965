"""The measured rule, step by step: measure the reference's noise, retry failures, and compare formulas in float64.

docs/rounding.md explains each step.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count, islice

import psutil
import torch
from torch import Tensor

from fastexp.parity.difference import Gap, Place
from fastexp.parity.judging.noise import Deviation, Noise, deviation, gaps_between, with_fills_of
from fastexp.parity.judging.outcome import Evidence, Floats, Outcome, Rerun
from fastexp.parity.running.arithmetic import Shaken, Widened
from fastexp.parity.tolerance import DEFAULTS, rounding_size
from fastexp.parity.values import Values, as_tensor, describe_worst, norm, split_like
from fastexp.support.errors import listing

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
        if outcome.difference:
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

    def _with_another_formula(self, failing: list[Place]) -> Place | None:
        """The first place that fails clearly, and in float64 too."""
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
        """Whether it is a gradient that holds only the others' rounding, as that of attention's key bias does."""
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
            return self._tensors(rerun(shaken))
        except Exception:
            return None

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
        """The reference may be the less accurate side. So the candidate may lie as far from the exact result."""
        if any(self._deviations[place].excess > MAX_APPEAL_EXCESS for place in failing):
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
        """An exact zero shows no noise. The candidate's value is rounding if it all but vanishes in float64."""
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
        """Whether the reference's own gradients jump as far when its inputs are shaken, as at two equal maxima."""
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
        """The side's results in float64. With `as_given`, they must be its results as given, up to rounding."""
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
    """One infinite element must not excuse an error in the others."""
    size = norm(tensor)
    return size if math.isfinite(size) else norm(tensor.nan_to_num(0, 0, 0))
