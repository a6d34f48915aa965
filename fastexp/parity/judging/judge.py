"""Whether the numbers of two runs are the same. Every check goes through here."""

import math
from collections import defaultdict, deque

import torch
from torch import Tensor

from fastexp.parity.difference import Difference, Place
from fastexp.parity.judging.noise import WORST_LIMIT, relative_errors
from fastexp.parity.judging.outcome import Evidence, Floats, Outcome
from fastexp.parity.judging.rule import NUDGE, Measurement
from fastexp.parity.running.arithmetic import Shaken, Widened
from fastexp.parity.tolerance import Tolerance, rounding_size
from fastexp.parity.values import (
    IN_THE_REFERENCE,
    Values,
    beyond_tolerance,
    coarsest,
    digest_of,
    float_dtypes,
    match_values,
    norm,
    same_bits,
)

NOISE_FLOOR = 0.01
"""With a fixed tolerance, near-zero gradients get an absolute tolerance of this fraction of the largest gradient's."""
LARGE_RMS, LARGE_WORST = 2e-5, 2e-3
"""What the screen allows a large call in float32, since a model's other modes and weights round otherwise."""
TIE_SHARE, TIES_BY_CHANCE = 0.05, 4
"""More ties than the larger of these count as a difference, or a fault could hide among them."""


class Judge:
    """Judges a series of calls to one pair: by the measured rule, or by a fixed tolerance if one is given.

    Args:
        learns: Whether the screen adapts to errors that have passed, which suits a training run's similar calls.
            It always does for large results.
    """

    def __init__(self, tolerance: Tolerance, *, learns: bool = False) -> None:
        self.tolerance = tolerance
        self._screen = _Screen(learns)
        self._approved: dict[int, Difference | None] = {}
        """The digests of results that have passed the rule, with any tie. Most trials of a call repeat them."""

    def __call__(self, evidence: Evidence, *, in_full: bool = True) -> Outcome:
        """Unless `in_full`, the measured rule is applied only to the tensors that fail a cheap screen."""
        floats, difference = match_values(evidence.expected, evidence.found)
        floats = {place: pair for place, pair in floats.items() if pair[0].numel()}
        unequal = {place for place, pair in floats.items() if not same_bits(*pair)}
        if difference:
            outcome = Outcome(difference)
        elif self.tolerance == Tolerance():
            outcome = self._measure(evidence, floats, unequal, in_full)
        else:
            outcome = self._apply_tolerance(evidence, floats)
        if outcome.difference and outcome.difference.kind != "unrepeatable":
            outcome.difference = _unrepeatable(evidence, "reference", "candidate") or outcome.difference
        outcome.is_exact = not unequal
        return outcome

    def _measure(self, evidence: Evidence, floats: Floats, unequal: set[Place], in_full: bool) -> Outcome:
        outcome, groups = Outcome(precision=evidence.precision), defaultdict[float, list[Place]](list)
        narrower = {p: c.dtype for p, (r, c) in floats.items() if p.role == "output" and c.itemsize < r.itemsize}
        # A Python float has no dtype, so a tensor in its place does not count as narrower.
        typed = [dtype for place, dtype in narrower.items() if float_dtypes(evidence.expected.get(place))]
        outcome.precision = outcome.precision or (coarsest(typed) if typed else None)
        digests = []
        for place, (reference, candidate) in floats.items():
            if place not in unequal and (not in_full or not reference.any()):
                continue
            # A narrower output passes at its own precision, and so do the gradients that flow back through it.
            allowed = [dtype for other, dtype in narrower.items() if place == other or place.role == "gradient"]
            allowed += [evidence.precision] if evidence.precision else []
            size = rounding_size(coarsest([reference.dtype, *allowed]))
            if not in_full and self._screen.passes(place, reference, candidate, size, evidence):
                continue
            if (digest := digest_of([reference, candidate])) in self._approved:
                outcome.tie = outcome.tie or self._approved[digest]
            else:
                groups[rounding_size(coarsest(allowed)) if allowed else 0.0].append(place)
                digests.append(digest)
        if not groups:
            return outcome
        for at_least, places in groups.items():
            outcome.absorb(Measurement(evidence, floats, places, at_least).judge())
            if outcome.difference:
                return outcome
            if not outcome.tie:
                for place in places:
                    self._screen.approve(place, *floats[place], evidence)
        # A nondeterministic reference would show enough noise to excuse any error. In a large call, the rule
        # excuses only tiny ones without asking float64, or saying that it could not.
        if (not evidence.is_large or outcome.notes or outcome.tie) and (
            difference := _unrepeatable(evidence, "reference")
        ):
            return Outcome(difference)
        self._approved |= dict.fromkeys(digests, outcome.tie)
        return outcome

    def _apply_tolerance(self, evidence: Evidence, floats: Floats) -> Outcome:
        dtype = coarsest([evidence.dtype, evidence.precision or evidence.dtype])
        rtol = self.tolerance.for_dtype(dtype)[0]
        difference = _beyond_tolerance(floats, self.tolerance, dtype, evidence)
        if difference is None:
            return Outcome(resolution={place.role: rtol for place in floats})
        gradients = (tensor for place, pair in floats.items() if place.role == "gradient" for tensor in pair)
        if difference.role != "gradient" or self.tolerance.for_dtype(dtype) == (0, 0):
            return Outcome(difference)
        if not all(gradient.isfinite().all() for gradient in gradients):
            return Outcome(difference)

        try:
            is_tie = self._is_tie(evidence, [difference.path or ""], dtype)
        except Exception:  # A side cannot run in float64, so nothing shows a tie.
            is_tie = False
        return Outcome(tie=difference) if is_tie else Outcome(difference)

    def _is_tie(self, evidence: Evidence, paths: list[str], dtype: torch.dtype) -> bool:
        """A tie goes away in float64, and also if the inputs move a little. A loss of precision does only one."""

        def agree(expected: Values, found: Values, tolerance: Tolerance, dtype: torch.dtype) -> bool:
            floats, difference = match_values(expected, found)
            return not difference and not _beyond_tolerance(floats, tolerance, dtype)

        sides = evidence.reference, evidence.candidate
        exact, wide = (side(Widened(NUDGE, paths)) for side in sides)
        as_given, moved = ({p: x for p, x in v.items() if p.role == "output"} for v in (evidence.expected, exact))
        # The move must not have changed the outputs, as it does for code that tests `y == 1`.
        if not agree(as_given, moved, Tolerance(), dtype) or not agree(exact, wide, self.tolerance, torch.float32):
            return False
        size = math.sqrt(torch.finfo(dtype).eps)
        for run in (0, 2, 4):
            expected, found = (side(Shaken(run, size, operations=False, inputs=True, labels=paths)) for side in sides)
            if agree(expected, found, self.tolerance, dtype):
                return True
        return False


def too_many_ties(tie: Difference, n_ties: int, n_calls: int) -> Difference:
    return tie.reworded(
        f"{tie}. That looks like another choice between equal values, but has happened in {n_ties} of {n_calls} calls, "
        "which is too often for ties"
    )


class _Screen:
    """Passes a tensor whose every element is within a few roundings of the reference's, without running anything."""

    HISTORY = 50

    def __init__(self, learns: bool) -> None:
        self._learns = learns
        self._history = defaultdict[Place, deque[tuple[float, float]]](lambda: deque(maxlen=self.HISTORY))

    def passes(self, place: Place, reference: Tensor, candidate: Tensor, size: float, evidence: Evidence) -> bool:
        rms, worst = errors = self._errors(place, reference, candidate, size, evidence)
        # The full rule would pass this much even if the shaken runs showed no noise at all.
        rms_limit, worst_limit = size / 2 * (1 + 3 / math.sqrt(reference.numel())), WORST_LIMIT * size / 2
        if (rms > rms_limit or worst > worst_limit) and (history := self._history[place]):
            rms_history, worst_history = map(sorted, zip(*history, strict=True))
            # Not the largest rms, or one flip of a ReLU would widen the limit for all that follows.
            rms_limit = max(rms_limit, 2 * rms_history[(len(history) - 1) * 9 // 10])
            worst_limit = max(worst_limit, 2 * worst_history[-1])
        if evidence.is_large and not self._learns and size == rounding_size(torch.float32):
            rms_limit, worst_limit = max(rms_limit, LARGE_RMS), max(worst_limit, LARGE_WORST)
        passes = rms <= rms_limit and worst <= worst_limit
        if passes and self._learns:
            self._history[place].append(errors)
        return passes

    def approve(self, place: Place, reference: Tensor, candidate: Tensor, evidence: Evidence) -> None:
        if self._learns or evidence.is_large:
            errors = self._errors(place, reference, candidate, rounding_size(reference.dtype), evidence)
            self._history[place].append(errors)

    def _errors(
        self, place: Place, reference: Tensor, candidate: Tensor, size: float, evidence: Evidence
    ) -> tuple[float, float]:
        # In float32, even an error in a very small column stands out against the whole tensor's rounding.
        by_lines = not (self._learns or evidence.is_large) or size > rounding_size(torch.float32)
        floor = evidence.floors.get(place)
        return relative_errors(reference, candidate, None if floor is None else floor / size, by_lines=by_lines)


def _beyond_tolerance(
    floats: Floats,
    tolerance: Tolerance,
    dtype: torch.dtype,
    evidence: Evidence | None = None,
    versus: str = IN_THE_REFERENCE,
) -> Difference | None:
    rtol, atol = tolerance.for_dtype(dtype)
    sizes = (norm(reference) for place, (reference, _) in floats.items() if place.role == "gradient")
    gradient_atol = max(atol, NOISE_FLOOR * rtol * max(filter(math.isfinite, sizes), default=0))
    for place, (reference, candidate) in floats.items():
        own_atol = gradient_atol if place.role == "gradient" else atol
        if evidence and evidence.floors and tolerance.atol is None:  # An optimizer's numbers can be tiny.
            own_atol = norm(evidence.floors[place]) if place in evidence.floors and rtol else 0.0
        if difference := beyond_tolerance(place, reference, candidate, rtol, own_atol, versus):
            return difference
    return None


def _unrepeatable(evidence: Evidence, *sides: str) -> Difference | None:
    """Check that a rerun gives the same result, within the default tolerance since GPU atomics are not exact."""
    for side in sides:
        first: Values = evidence.expected if side == "reference" else evidence.found
        floats, difference = match_values(first, getattr(evidence, side)(None), "the first time")
        if difference := difference or _beyond_tolerance(floats, Tolerance(), evidence.dtype, None, "the first time"):
            advice = "If it has a random generator of its own, use fastexp.check_distribution"
            return difference.reworded(f"the {side} disagrees with itself: {difference}. {advice}", "unrepeatable")
    return None
