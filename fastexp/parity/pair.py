"""`check_pair`: whether two callables agree, how much faster one is, and how much memory it saves."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastexp.parity import generators
from fastexp.parity.calls import Outcome, compare_calls, fresh_copy, jittered, unlike_buffers
from fastexp.parity.costs import Costs, measure
from fastexp.parity.sides import Arguments, Sides, as_modules, cases, copied, needs_gradient, with_gradients
from fastexp.parity.tolerance import EXACT, Tolerance
from fastexp.parity.values import coarsest_dtype, comparable, find_difference
from fastexp.support.errors import ArgumentError, check_range, describe_fault
from fastexp.support.trees import leaves, map_every_leaf

TIMED_CASES = 8


@dataclass
class PairResult:
    """False if the two sides differ. Printing it says how, or what each costs."""

    difference: str | None = None
    n_cases: int = 0
    """The sets of inputs that were compared. With a difference, the last is the one that showed it."""
    n_ties: int = 0
    """Those on which rounding flipped a discrete choice, so that only the gradients differed."""
    gradients_of: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    """Measured only if the sides agree."""

    def __bool__(self) -> bool:
        return self.difference is None

    def __repr__(self) -> str:
        if self.difference is not None:
            worst = [f"  {line}" for line in getattr(self.difference, "worst_elements", [])]
            lines = [
                f"DIFFERENT, on case {self.n_cases}: {self.difference}",
                *["The worst elements:"] * bool(worst),
                *worst,
            ]
            return "\n".join([*lines, *self.notes])
        gradients = f"the gradients of {', '.join(self.gradients_of)}" if self.gradients_of else "no gradients"
        ties = f", with {self.n_ties} tie(s)" if self.n_ties else ""
        summary = f"The same on {self.n_cases:,} case(s){ties}. Compared: the outputs, and {gradients}."
        return "\n".join([summary, *([str(self.costs)] if self.costs else []), *self.notes])


def check_pair(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Arguments | Iterable[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    time_s: float = 1.0,
) -> PairResult:
    """Give two functions or modules equal inputs, and compare their outputs and gradients as `impl=checked` does.

    Args:
        inputs: One tuple of arguments, or a list or other iterable of such cases. Each call gets its own copies,
            and the same state of torch's, NumPy's and Python's generators.
        rtol: With `atol`, the bound on the norm of each difference. None suits the dtype.
        time_s: About how long to time both sides. With 0, neither time nor memory is measured.
    """
    for name, value in {"rtol": rtol, "atol": atol, "time_s": time_s}.items():
        check_range(name, value, at_least=0)
    declared = getattr(candidate, "tolerance", None)
    tolerance = Tolerance(rtol, atol).otherwise(declared if isinstance(declared, Tolerance) else Tolerance())
    result, timed = PairResult(), list[Arguments]()
    with generators.forked():
        sides = as_modules(reference, candidate, result.notes)
    for arguments in cases(inputs):
        result.n_cases += 1
        with generators.forked():
            is_chosen = any(needs_gradient(leaf) for _, leaf in leaves(arguments))
            arguments = fresh_copy(arguments if is_chosen else with_gradients(sides, arguments, result.notes))
            difference, is_tie = _compare(sides, arguments, tolerance, result.notes)
        if difference and not is_tie and not is_chosen and difference.startswith("the gradient of input"):
            result.notes.append("If that input's gradient does not matter, set requires_grad on those whose does.")
        if difference and not is_tie:
            result.difference = difference
            return result
        result.n_ties += is_tie
        names = [name for name, leaf in leaves(arguments, "input") if needs_gradient(leaf)]
        names += ["the parameters"] * any(parameter.requires_grad for parameter in sides[1].parameters())
        result.gradients_of = list(dict.fromkeys([*result.gradients_of, *names]))
        timed += [arguments][: TIMED_CASES - len(timed)]
    if not result.n_cases:
        raise ArgumentError("inputs has no case. For a call without arguments, give the empty tuple.")
    result.notes = list(dict.fromkeys(result.notes))
    if time_s:
        with generators.forked():
            result.costs = measure(*sides, timed, time_s)
    return result


def _compare(sides: Sides, arguments: Arguments, tolerance: Tolerance, notes: list[str]) -> Outcome:
    output, left = _call(sides[0], arguments)
    try:
        own_output, own_left = _call(sides[1], arguments)
    except Exception as error:
        return _raised(error)
    trained = [{name for name, weight in side.named_parameters() if weight.requires_grad} for side in sides]
    if frozen := trained[0] & dict(sides[1].named_parameters()).keys() - trained[1]:
        return Outcome(f"the parameter {min(frozen)} requires a gradient only in the reference")
    if all(leaf is None or (isinstance(leaf, Tensor) and leaf.isnan().all()) for _, leaf in leaves(output)):
        notes.append("The reference's output is empty, None or all NaN, so that agreeing with it says little.")

    changes = [find_difference("input", _contents(arguments), after, EXACT) for after in (left, own_left)]
    if change_alike := all(changes) and not find_difference("input", left, own_left, tolerance):
        notes.append("Both sides change their inputs, in the same way.")
    for role, side, first, change in zip(("reference", "candidate"), sides, (output, own_output), changes, strict=True):
        if change and not change_alike:
            return Outcome(f"the {role} changes its inputs: afterwards {change.replace('in the reference', 'before')}")
        again = find_difference(
            "output", first, _call(side, arguments)[0], tolerance, coarsest_dtype([arguments, first])
        )
        if again:
            return Outcome(f"the {role} disagrees with itself: {again.replace('in the reference', 'the first time')}")

    compare = partial(compare_calls, *sides, kwargs={}, tolerance=tolerance, own_buffers=unlike_buffers(*sides))
    try:
        outcome = compare(arguments)
    except Exception as error:
        compare_calls(sides[0], sides[0], arguments, {}, tolerance)  # If the fault is the reference's, this raises it.
        return _raised(error)
    if outcome.is_tie:  # A tie goes away if the inputs move a little, and a fault of the narrow dtype does not.
        size = math.sqrt(torch.finfo(coarsest_dtype([arguments])).eps)
        moved = (compare(jittered(arguments, size, seed)) for seed in range(3))
        return outcome._replace(is_tie=any(other.difference is None for other in moved))
    return outcome


def _raised(error: Exception) -> Outcome:
    return Outcome(f"the candidate raised {describe_fault(error)}")


def _call(side: nn.Module, arguments: Arguments) -> tuple[Any, Any]:
    """The output, and the arguments as the call left them."""
    with generators.forked(), torch.enable_grad():
        output = comparable(copied(side)(*(own := fresh_copy(arguments))))
    return output, _contents(own)


def _contents(arguments: Arguments) -> Any:
    """What of the arguments can be told to have changed: not generators, modules and other such objects."""
    plain = (Tensor, np.ndarray, np.generic, int, float, str, set)
    return comparable(map_every_leaf(lambda leaf: leaf if isinstance(leaf, plain) else None, arguments))
