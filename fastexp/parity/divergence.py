"""Which submodule is to blame: the first that differs when both sides give it equal inputs."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastexp.parity import generators
from fastexp.parity.arithmetic import eager
from fastexp.parity.calls import Call, detached, fresh_copy, map_inputs, named_inputs
from fastexp.parity.comparison import Comparison
from fastexp.parity.judge import Judge
from fastexp.parity.sides import Side, submodules
from fastexp.parity.traces import Trial, quietly, trace
from fastexp.parity.values import comparable, flatten
from fastexp.parity.weights import match_weights

MAX_CALLS = 4
"""Of one submodule that are compared. A recurrent cell may get thousands."""


class _Entry(NamedTuple):
    call: Call
    generator_state: dict[str, Any]


def first_divergence(comparison: Comparison, call: Call, trial: Trial) -> str | None:
    """The name of that submodule in the reference, as deep as the difference can be followed."""
    roots = comparison.reference.root, comparison.candidate.root
    if roots[0] is None or roots[1] is None:
        return None
    theirs, ours = submodules(roots[0]), submodules(roots[1])
    prefix = comparison.weights.prefixes
    ours = {prefix[0] + name.removeprefix(prefix[1]): module for name, module in ours.items()}
    pairs = {name: (module, ours[name]) for name, module in theirs.items() if name and name in ours}

    blamed, inner_trial = None, replace(trial, method=None)
    with eager(), quietly():
        while inner := [name for name in pairs if blamed is None or name.startswith(f"{blamed}.")]:
            expected, found = (
                _record(side, call, trial, {name: pairs[name][k] for name in inner})
                for k, side in enumerate((comparison.reference, comparison.candidate))
            )
            entries = (
                (name, *both) for name in expected for both in zip(expected[name], found.get(name, []), strict=False)
            )
            culprit = next(
                (name for name, *both in entries if _differs(comparison, pairs[name], inner_trial, *both)), None
            )
            if culprit is None:
                break
            blamed = culprit
    return blamed


def _record(side: Side, call: Call, trial: Trial, modules: dict[str, nn.Module]) -> dict[str, list[_Entry]]:
    """The arguments of the outermost calls to those modules, in the order of their first."""
    entries: dict[str, list[_Entry]] = {}
    running: list[str] = []

    def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not running and len(entries.setdefault(name, [])) < MAX_CALLS:
            entries[name].append(_Entry(detached(fresh_copy(Call(*args, **kwargs))), generators.get_state()))
        running.append(name)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks, suppress(Exception):  # What a failing side did first is still of use.
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        trace(side, call, replace(trial, backward="none"))
    return entries


def _differs(
    outer: Comparison, modules: tuple[nn.Module, nn.Module], trial: Trial, expected: _Entry, found: _Entry
) -> bool:
    """The sides may describe one thing in two ways, such as a causal mask. So both descriptions must show it."""
    sides = []
    for whole, module in zip((outer.reference, outer.candidate), modules, strict=True):
        whole.state.restore()
        sides.append(Side(module))
    reference, candidate = sides
    comparison = Comparison(
        reference, candidate, match_weights(reference, candidate, "own"), Judge(outer.judge.tolerance), outer.precision
    )
    with generators.forked():
        generators.set_state(expected.generator_state)
        return all(_differs_on(comparison, call, trial) for call in _descriptions(expected.call, found.call))


def _descriptions(expected: Call, found: Call) -> Iterator[Call]:
    yield expected
    theirs = named_inputs(expected)

    def same_numbers(leaf: Any, path: str) -> Any:
        other = theirs.get(path)
        is_alike = isinstance(leaf, Tensor) and isinstance(other, Tensor) and leaf.shape == other.shape
        return other if is_alike and leaf.is_floating_point() else leaf

    yield map_inputs(same_numbers, found)


def _differs_on(comparison: Comparison, call: Call, trial: Trial) -> bool:
    """Only the outputs that both give count: attention returns its weights, unless it is fused."""
    try:
        expected = trace(comparison.reference, call, replace(trial, gradients=False, select=None)).values
    except Exception:  # This description is not one that the reference understands.
        return True
    try:
        found = trace(comparison.candidate, call, replace(trial, gradients=False, select=None)).values
    except Exception:
        return True
    common = [place for place in expected if all(isinstance(side.get(place), Tensor) for side in (expected, found))]

    def select(output: Any) -> list[Any]:
        values = flatten("output", "output", comparable(output))
        return [values[place] for place in common if place.role == "output"]

    try:
        return bool(comparison.compare(call, replace(trial, select=select), in_full=False).difference)
    except Exception:
        return False
