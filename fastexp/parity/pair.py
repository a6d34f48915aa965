"""`check_pair`: whether two callables agree, how much faster one is, and how much memory it saves."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastexp.parity import generators
from fastexp.parity.calls import Outcome, compare_calls, fresh_copy, jittered
from fastexp.parity.costs import Costs, measure
from fastexp.parity.state import CallableModule
from fastexp.parity.tolerance import EXACT, Tolerance
from fastexp.parity.values import coarsest_dtype, comparable, find_difference
from fastexp.support.errors import ArgumentError, check_range
from fastexp.support.trees import leaves, map_every_leaf, map_leaves

Arguments = tuple[Any, ...]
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
        sides = _as_modules(reference, candidate, result.notes)
    for arguments in _cases(inputs):
        result.n_cases += 1
        with generators.forked():
            arguments = _with_gradients(sides, fresh_copy(arguments))
            difference, is_tie = _compare(sides, arguments, tolerance, result.notes)
        if difference and not is_tie:
            result.difference = difference
            return result
        result.n_ties += is_tie
        names = [name for name, leaf in leaves(arguments, "input") if _needs_gradient(leaf)]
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


def _cases(inputs: Any) -> Iterator[Arguments]:
    if isinstance(inputs, Mapping | str):
        raise ArgumentError("inputs must be a tuple of arguments, or an iterable of such. Bind keywords with partial.")
    for case in [inputs] if isinstance(inputs, tuple | Tensor | np.ndarray) else inputs:
        is_batch = isinstance(case, list) and all(isinstance(item, Tensor) for item in case)  # as a DataLoader's is
        yield tuple(case) if isinstance(case, tuple) or (is_batch and case) else (case,)


def _as_modules(reference: Any, candidate: Any, notes: list[str]) -> tuple[nn.Module, nn.Module]:
    """Copies, since a call may change a module's state."""
    first, second = (
        _copied(side) if isinstance(side, nn.Module) else CallableModule(side) for side in (reference, candidate)
    )
    ours = getattr(second, "as_reference", dict)(dict(second.named_parameters()))
    shapes = [
        {name: weight.shape for name, weight in weights.items()} for weights in (dict(first.named_parameters()), ours)
    ]
    if shapes[0] == shapes[1]:
        return first, second
    notes.append(
        "The sides' parameters differ in name or shape, so each ran on its own, and their gradients were not compared."
    )
    return CallableModule(first.__call__), CallableModule(second.__call__)


def _copied(module: nn.Module) -> nn.Module:
    """It shares the parameters, which may be large and which nothing here changes."""
    kept = [*module.parameters(), *(v for m in module.modules() for v in vars(m).values() if _needs_gradient(v))]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in kept})


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _with_gradients(sides: tuple[nn.Module, nn.Module], arguments: Arguments) -> Arguments:
    """If no input asks for a gradient: for the first float tensor, and for those to which both sides give one."""
    if any(_needs_gradient(leaf) for _, leaf in leaves(arguments)):
        return arguments
    trial = map_leaves(Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), arguments)
    floats = [leaf for _, leaf in leaves(trial) if _needs_gradient(leaf)]
    for side in sides if floats else ():
        try:
            with generators.forked(), torch.enable_grad():
                outputs = [leaf.sum() for _, leaf in leaves(side(*fresh_copy(trial))) if _needs_gradient(leaf)]
                gradients = torch.autograd.grad(outputs, floats, allow_unused=True)
        except Exception:  # It is not differentiable. If it fails without gradients too, the comparison shows that.
            return arguments
        for tensor, gradient in list(zip(floats, gradients, strict=True))[1:]:
            tensor.requires_grad_(gradient is not None)
        floats = list(filter(_needs_gradient, floats))
    chosen: Arguments = trial
    return chosen


def _compare(
    sides: tuple[nn.Module, nn.Module], arguments: Arguments, tolerance: Tolerance, notes: list[str]
) -> Outcome:
    output, left = _call(sides[0], arguments)
    try:
        own_output, own_left = _call(sides[1], arguments)
    except Exception as error:
        return Outcome(f"the candidate raised {error!r}, and the reference did not")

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

    outcome = compare_calls(*sides, arguments, {}, tolerance)
    if outcome.is_tie:  # A tie goes away if the inputs move a little, and a fault of the narrow dtype does not.
        size = math.sqrt(torch.finfo(coarsest_dtype([arguments])).eps)
        moved = (compare_calls(*sides, jittered(arguments, size, seed), {}, tolerance) for seed in range(3))
        return outcome._replace(is_tie=any(other.difference is None for other in moved))
    return outcome


def _call(side: nn.Module, arguments: Arguments) -> tuple[Any, Any]:
    """The output, and the arguments as the call left them."""
    with generators.forked(), torch.enable_grad():
        output = comparable(_copied(side)(*(own := fresh_copy(arguments))))
    return output, _contents(own)


def _contents(arguments: Arguments) -> Any:
    """What of the arguments can be told to have changed: not generators, modules and other such objects."""
    plain = (Tensor, np.ndarray, np.generic, int, float, str, set)
    return comparable(map_every_leaf(lambda leaf: leaf if isinstance(leaf, plain) else None, arguments))
