"""Comparing two sides on one call: what they return, their gradients, and what they change."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.difference import Difference, Gap, Place
from fastexp.parity.judging.judge import Judge
from fastexp.parity.judging.outcome import Evidence, Outcome, is_large
from fastexp.parity.judging.rule import VANISHED
from fastexp.parity.running.arithmetic import Arithmetic, Poisoned, Shaken, Widened, tf32_operations
from fastexp.parity.running.calls import Call, named_inputs
from fastexp.parity.running.rows import Rows
from fastexp.parity.running.sides import Side
from fastexp.parity.running.state import Snapshot
from fastexp.parity.running.traces import Trace, Trial, autocast_devices, quietly, trace
from fastexp.parity.running.weights import Named, Weights
from fastexp.parity.tolerance import EXACT
from fastexp.parity.values import (
    Values,
    are_opaque,
    as_tensor,
    coarsest,
    compare_dtypes,
    digest_of,
    find_difference,
    float_dtypes,
    norm,
)
from fastexp.support.errors import describe_fault, listing

WEIGHTS_RAN = {
    "shared": "with both sides on the candidate's weights",
    "edited": "with each side on its own weights, since the candidate's are an edited copy",
    "own": "with each side on its own weights",
}
TEST_IT = "fastexp.check_distribution tests that"
IF_RANDOM = "If both sides are random, use fastexp.check_distribution"
CLOSE = 0.01
TF32_NOTE = "CUDA may run some of these float32 operations in TF32, so its rounding was allowed for."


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
        rows, left_out = Rows(*values), {*opaque, *(expected.trace.attributes.keys() ^ found.trace.attributes.keys())}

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
        outcome.has_result = not all(_says_nothing(*item) for item in values[0].items())
        if not outcome.difference:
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
        """Whether the gaps between the sides vanish in float64, and the candidate's outputs are close as given."""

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
        """Those of a side's parameters and buffers that the other side has too, by the reference's names."""
        parameters = {name: weights[name] for name in side.parameters()}
        if side is self.candidate:
            parameters = self.weights.as_reference(parameters)
        buffers = {name: weights[name] for name in self._shared_buffers if name in weights and name not in parameters}
        return buffers | (parameters if self.weights.are_alike else {})

    def _state_to_compare(self, expected: _Observation, found: _Observation) -> tuple[Named, Named]:
        """The buffers that either call changed, and all parameters if either changed one."""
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
    """Buffers that differ from the start are constants of each side. Sharing them would hide a wrong mask or table."""
    ours = candidate.buffers()
    return [name for name, x in reference.buffers().items() if not find_difference(name, x, ours.get(name), EXACT)]


def is_on_gpu(leaves: list[object]) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves)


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
        return bool(tf32_operations())
    return bool(census.float32_operations & tf32_operations())


def _observe(side: Side, call: Call, trial: Trial, arithmetic: Arithmetic | None = None) -> _Observation:
    run, after = trace(side, call, trial, arithmetic), side.snapshot()
    before = side.state.weights()
    return _Observation(run, after, [name for name, x in after.weights().items() if x is not before.get(name)])


def _digest(found: _Observation) -> int | None:
    """Of all that a call gave and changed. None if it is small, or cannot be digested."""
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
