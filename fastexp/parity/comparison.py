"""Comparing two sides on one call: what they return, their gradients, and what they change."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.arithmetic import Arithmetic, Poisoned, Shaken, Widened, is_on_gpu
from fastexp.parity.rounding import (
    NUDGE,
    VANISHED,
    WORST_LIMIT,
    Evidence,
    Floats,
    Measurement,
    Outcome,
    is_large,
    relative_errors,
)
from fastexp.parity.sides import Call, Side, Snapshot, named_inputs
from fastexp.parity.traces import TouchedRows, Trace, Trial, autocast_devices, quietly, trace
from fastexp.parity.values import (
    EXACT,
    IN_THE_REFERENCE,
    Difference,
    Gap,
    Place,
    Tolerance,
    Values,
    are_opaque,
    as_tensor,
    beyond_tolerance,
    coarsest,
    compare_dtypes,
    digest_of,
    find_difference,
    float_dtypes,
    match_values,
    norm,
    rounding_size,
    same_bits,
)
from fastexp.parity.weights import Named, Weights
from fastexp.support.devices import Family, allows_tf32
from fastexp.support.errors import describe_fault, listing

# Whether the numbers of two runs are the same. Every check goes through here.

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
        """Judge a call. Unless `in_full`, the measured rule gets only the tensors that fail a cheap screen."""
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
            if not outcome.tie and not outcome.has_open_noise:
                for place in places:
                    self._screen.approve(place, *floats[place], evidence)
        # A nondeterministic reference would show enough noise to excuse any error. In a large call, the rule
        # excuses only tiny ones without asking float64, or saying that it could not.
        if (not evidence.is_large or outcome.notes or outcome.tie) and (
            difference := _unrepeatable(evidence, "reference")
        ):
            return Outcome(difference)
        if not outcome.has_open_noise:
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
        # A tie goes away in float64, and also if the inputs move a little. A loss of precision does only one.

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


WEIGHTS_RAN = {
    "shared": "with both sides on the candidate's weights",
    "edited": "with each side on its own weights, since the candidate's are an edited copy",
    "own": "with each side on its own weights",
}
TEST_IT = "fastexp.check_distribution tests that"
IF_RANDOM = "If both sides are random, use fastexp.check_distribution"
CLOSE = 0.01
TF32_NOTE = "CUDA may run some of these float32 operations in TF32, so its rounding was allowed for."
MASKS_NOTE = "On a GPU, dropout's masks depend on the dtype and the kernel, so both sides were given those of float32."


class _Observation(NamedTuple):
    trace: Trace
    state: Snapshot
    """The side's state after the call."""
    written: list[str]
    """The parameters and buffers that the call changed."""


class Comparison:
    """Two sides that get the same calls. Each keeps its state from one call to the next.

    Args:
        precision: A dtype whose rounding the candidate is allowed.
        shared_buffers: The names of the buffers to keep equal on both sides. By default, those that are equal now.
    """

    def __init__(
        self,
        reference: Side,
        candidate: Side,
        weights: Weights,
        judge: Judge,
        precision: torch.dtype | None = None,
        shared_buffers: list[str] | None = None,
    ) -> None:
        self.reference, self.candidate, self.weights, self.judge = reference, candidate, weights, judge
        self.precision = precision
        self._uses_tf32: bool | None = None
        self._needs_float32_masks = False
        self._shared_buffers = equal_buffers(reference, candidate) if shared_buffers is None else shared_buffers

    def share_weights(self) -> None:
        """Give the reference the candidate's parameters, and the buffers that they have in common."""
        ours = self._comparable(self.candidate, self.candidate.state.weights())
        self.reference.state = self.reference.state.with_weights(ours)

    def compare(
        self, call: Call, trial: Trial, *, in_full: bool = True, poisoned: bool = False, passed: int | None = None
    ) -> Outcome:
        """Run both sides, and keep their new states if they agree. An exception in the reference propagates.

        Args:
            in_full: If false, the measured rule is applied only to tensors that fail a cheap screen.
            poisoned: Whether the candidate's uninitialised memory is filled with NaN.
            passed: The `digest` of results that have passed. If the candidate repeats them, the reference is not run.
        """
        compare = partial(self._compare, call, in_full=in_full, poisoned=poisoned, passed=passed)
        outcome = compare(self.with_masks(trial))
        if (outcome.difference or outcome.has_open_noise) and outcome.draws_on_gpu and not self._needs_float32_masks:
            # On CUDA, one seed gives each dtype other masks. Only now, since compiled code would keep its own.
            again = compare(replace(trial, float32_masks=True))
            if not again.difference or again.difference.kind != "random":
                outcome, self._needs_float32_masks = again, True
        if self._needs_float32_masks and not outcome.difference:
            outcome.notes.append(MASKS_NOTE)
        return outcome

    def with_masks(self, trial: Trial) -> Trial:
        """Return the trial with dropout as it has been compared."""
        return replace(trial, float32_masks=trial.float32_masks or self._needs_float32_masks)

    def _compare(self, call: Call, trial: Trial, *, in_full: bool, poisoned: bool, passed: int | None) -> Outcome:
        try:
            # The candidate goes first, so that memory which it fails to write cannot hold the reference's result.
            found = _observe(self.candidate, call, trial, Poisoned() if poisoned else None)
        except Exception as error:
            trace(self.reference, call, trial)
            sentence = f"the candidate raised {describe_fault(error)}"
            return Outcome(Difference(sentence, "exception", found=type(error).__name__))
        digest = _digest(found) if in_full or passed is not None else None
        if passed is not None and digest == passed:
            return Outcome()
        expected = _observe(self.reference, call, trial)
        if difference := _side_effect(expected.trace, found.trace):
            return Outcome(difference)

        theirs, ours = self._state_to_compare(expected, found)
        values = self._values(self.reference, expected.trace, theirs), self._values(self.candidate, found.trace, ours)
        opaque = [place for place, leaf in values[0].items() if are_opaque(leaf, values[1].get(place))]
        rows, left_out = (
            TouchedRows(*values),
            {*opaque, *(expected.trace.attributes.keys() ^ found.trace.attributes.keys())},
        )

        def compared(own: Values) -> Values:
            return rows.compact({place: leaf for place, leaf in own.items() if place not in left_out})

        values = compared(values[0]), compared(values[1])
        evidence = self.evidence(call, trial, *values, draws=expected.trace.draws, view=compared)
        if poisoned:
            rerun = evidence.candidate
            evidence = replace(evidence, candidate=lambda arithmetic: rerun(arithmetic or Poisoned()))
        outcome = self.judge(evidence, in_full=in_full)
        if outcome.difference and outcome.difference.kind in ("value", "shape"):
            outcome.difference = _blame_draws(outcome.difference, expected.trace, found.trace)
        outcome.difference = outcome.difference and rows.renumbered(outcome.difference)
        if opaque:
            words = f"{listing([*map(str, opaque)], 4)}, whose contents cannot be read"
            outcome.gaps.append(Gap(words, "outputs", "Pass a `select` that picks the values to compare."))
        outputs = ({place: x for place, x in side.items() if place.role == "output"} for side in values)
        difference, notes = compare_dtypes(*outputs)
        outcome.absorb(Outcome(difference, notes=[*notes, TF32_NOTE] if self._uses_tf32 else notes))
        outcome.changes_inputs, outcome.digest = bool(expected.trace.mutation), digest
        outcome.is_large, outcome.has_own_backward = evidence.is_large, found.trace.has_own_backward
        outcome.draws_on_gpu = evidence.is_random and is_on_gpu(values[0].values())
        outcome.has_result = not all(_says_nothing(*item) for item in values[0].items())
        if not outcome.difference and not outcome.has_open_noise:
            # The reference continues from the candidate's state, so that rounding error does not accumulate.
            self.reference.state, self.candidate.state = expected.state.with_weights(ours), found.state
        return outcome

    def evidence(
        self,
        call: Call,
        trial: Trial,
        expected: Values,
        found: Values,
        draws: int | None,
        view: Callable[[Values], Values] = dict,
    ) -> Evidence:
        """Bundle a call's results with functions that rerun each side.

        Args:
            draws: The reference's `Trace.draws`.
            view: Maps a rerun's values to those that are compared.
        """
        watched = [place.path for place in expected if place.role == "state"]

        def rerun(side: Side, arithmetic: Arithmetic | None) -> Values:
            with quietly():
                again = trace(side, call, trial, arithmetic)
            if isinstance(arithmetic, Shaken) and again.draws != draws:  # As compiled code does when it runs eagerly.
                raise RuntimeError("A shaken run drew other random numbers, which would pass for noise.")
            weights = self._comparable(side, side.parameters() | side.buffers()) if watched else {}
            return view(
                self._values(side, again, {name: weights[name].detach().clone() for name in watched if name in weights})
            )

        reruns = partial(rerun, self.reference), partial(rerun, self.candidate)
        inputs = [leaf for leaf in named_inputs(call).values() if isinstance(leaf, Tensor | np.ndarray)]
        outputs = [leaf for place, leaf in expected.items() if place.role == "output"]
        autocast = map(torch.get_autocast_dtype, autocast_devices())
        if self._uses_tf32 is None:
            self._uses_tf32 = is_on_gpu([*inputs, *outputs]) and any(map(_may_use_tf32, reruns))
        return Evidence(
            expected,
            found,
            *reruns,
            dtype=coarsest([*float_dtypes([inputs, outputs]), *autocast]),
            precision=self.precision or (torch.float16 if self._uses_tf32 else None),  # Both have 10 bits.
            n_input_elements=sum(int(np.prod(leaf.shape)) for leaf in inputs),
            is_random=draws is not None,
            has_equal_weights=self.weights.are_alike,
        )

    def only_round(self, call: Call, trial: Trial) -> bool:
        """Return whether the sides' gaps vanish in float64, and the candidate's outputs are close as given."""

        def results(side: Side, arithmetic: Arithmetic | None) -> dict[Place, Tensor]:
            values = self._values(side, trace(side, call, trial, arithmetic), {})
            return {place: t.double() for place, x in values.items() if (t := as_tensor(x)) is not None}

        try:
            expected, found = (results(side, None) for side in (self.reference, self.candidate))
            exact, wide = (results(side, Widened()) for side in (self.reference, self.candidate))
            gaps = {place: norm(found[place] - expected[place]) for place in expected}
            return all(
                gap <= (CLOSE * norm(expected[place]) if place.role == "output" else sys.float_info.max)
                and norm(wide[place] - exact[place]) <= VANISHED * (gap + norm(exact[place]))
                for place, gap in gaps.items()
            )
        except Exception:  # A side cannot run in float64, so nothing excuses it.
            return False

    def _values(self, side: Side, run: Trace, state: Named) -> Values:
        """Collect the outputs, state and gradients to compare, under the reference's names."""
        values = run.values | run.attributes | {Place("state", name): tensor for name, tensor in state.items()}
        if run.gradients is None:
            return values
        gradients = {
            name: weight.new_zeros(()).expand_as(weight) if (own := run.gradients.get(name)) is None else own
            for name, weight in side.parameters().items()
        }
        if side is self.candidate:
            try:
                gradients = self.weights.as_reference(gradients)
            except RuntimeError:  # Few of torch's views take a sparse tensor.
                gradients = self.weights.as_reference(
                    {name: x.to_dense().contiguous() for name, x in gradients.items()}
                )
        return values | {Place("gradient", name): gradients[name] for name in self.weights.trained}

    def _comparable(self, side: Side, weights: Named) -> Named:
        """Return those of a side's parameters and buffers that the other side has too, by the reference's names."""
        parameters = {name: weights[name] for name in side.parameters()}
        if side is self.candidate:
            parameters = self.weights.as_reference(parameters)
        buffers = {name: weights[name] for name in self._shared_buffers if name in weights and name not in parameters}
        return buffers | (parameters if self.weights.are_alike else {})

    def _state_to_compare(self, expected: _Observation, found: _Observation) -> tuple[Named, Named]:
        """Return the buffers that either call changed, and all parameters if either changed one."""
        written = {*expected.written, *found.written}
        if not written:
            return {}, {}
        if written & {*self.reference.parameters(), *self.candidate.parameters()}:
            written |= set(self.reference.parameters())
        theirs = self._comparable(self.reference, expected.state.weights())
        ours = self._comparable(self.candidate, found.state.weights())
        names = [name for name in theirs if name in written and name in ours]
        return {name: theirs[name] for name in names}, {name: ours[name] for name in names}


def equal_buffers(reference: Side, candidate: Side) -> list[str]:
    # Buffers that differ from the start are constants of each side. Sharing them would hide a wrong mask or table.
    ours = candidate.buffers()
    return [name for name, x in reference.buffers().items() if not find_difference(name, x, ours.get(name), EXACT)]


def _says_nothing(place: Place, leaf: object) -> bool:
    if place.role == "gradient" and isinstance(leaf, Tensor):
        return not leaf.to_dense().nan_to_num().any()
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel():
        return bool(leaf[(0,) * leaf.ndim].isnan() and leaf.isnan().all())
    return leaf is None or (isinstance(leaf, Tensor | np.ndarray) and 0 in leaf.shape)


def _may_use_tf32(rerun: "partial[Values]") -> bool:
    try:
        rerun(census := Arithmetic())
    except Exception:  # Some code cannot run under a dispatch mode, so what it uses is unknown.
        return torch.cuda.is_initialized() and any(map(allows_tf32, get_args(Family)))
    return census.uses_tf32


def _observe(side: Side, call: Call, trial: Trial, arithmetic: Arithmetic | None = None) -> _Observation:
    run, after = trace(side, call, trial, arithmetic), side.snapshot()
    before = side.state.weights()
    return _Observation(run, after, [name for name, x in after.weights().items() if x is not before.get(name)])


def _digest(found: _Observation) -> int | None:
    """Digest all that a call gave and changed. None if it is small, or cannot be digested."""
    run = found.trace
    leaves = [
        leaf
        for leaf in (*run.values.values(), *run.attributes.values(), *(run.gradients or {}).values())
        if leaf is not None
    ]
    if run.overwrite or run.reuses_output or not is_large(leaves):
        return None
    leaves += [found.state.weights()[name] for name in found.written]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    others = [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
    if len(tensors) + len(others) < len(leaves):
        return None
    return hash((digest_of(x for x in map(as_tensor, tensors) if x is not None), *others))


def _side_effect(expected: Trace, found: Trace) -> Difference | None:
    for side, own, other in [("reference", expected, found), ("candidate", found, expected)]:
        if own.mutation and not other.mutation:
            return own.mutation.reworded(f"the {side} changes its inputs: afterwards {own.mutation}", "mutation")
    if found.overwrite and not expected.overwrite:
        sentence = f"the candidate's backward pass overwrites a tensor that others may still need: {found.overwrite}"
        return found.overwrite.reworded(sentence, "mutation")
    if found.reuses_output and not expected.reuses_output:
        return Difference("the candidate reuses its output's memory, so a call overwrites the last result", "mutation")
    return None


def _blame_draws(difference: Difference, expected: Trace, found: Trace) -> Difference:
    if expected.draws == found.draws:
        return difference
    if difference.role == "gradient":  # The outputs come first, so they agree.
        advice = "The outputs agree, so a recomputed forward pass may have drawn other random numbers"
        return difference.reworded(f"{difference}. {advice}")
    if expected.draws is None or found.draws is None:
        side = "candidate" if expected.draws is None else "reference"
        return difference.reworded(f"{difference}. Only the {side} draws random numbers. {IF_RANDOM}")
    sentence = f"the random draws differ, so the results can at most be equal in distribution: {difference}. {TEST_IT}"
    return difference.reworded(sentence, "random")
