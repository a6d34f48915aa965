"""Which submodule is to blame: the first that differs when both sides give it equal inputs."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastexp.parity.comparison import Comparison
from fastexp.parity.difference import Difference
from fastexp.parity.judging.judge import Judge
from fastexp.parity.running import generators
from fastexp.parity.running.arithmetic import eager
from fastexp.parity.running.calls import Call, detached, fresh_copy, map_inputs, named_inputs
from fastexp.parity.running.sides import Side, submodules
from fastexp.parity.running.traces import Trial, quietly, trace
from fastexp.parity.running.weights import match_weights
from fastexp.parity.values import comparable, flatten

MAX_CALLS = 4
"""The most calls of one submodule to compare. A recurrent cell may get thousands."""

Twins = tuple[nn.Module, nn.Module]


class _Entry(NamedTuple):
    call: Call
    generator_state: dict[str, Any]


def first_divergence(comparison: Comparison, call: Call, trial: Trial, difference: Difference) -> str | None:
    """Return the reference's name for the innermost submodule to which the difference can be traced."""
    reference, candidate = comparison.reference.root, comparison.candidate.root
    if reference is None or candidate is None:
        return None
    their_prefix, own_prefix = comparison.weights.prefixes
    ours = {their_prefix + name.removeprefix(own_prefix): module for name, module in submodules(candidate).items()}
    twins = {name: (module, ours[name]) for name, module in submodules(reference).items() if name and name in ours}

    search, blamed = _Search(comparison, call, trial, in_full=difference.kind == "formula"), None
    with eager(), quietly():
        while culprit := search.first_among(twins):
            blamed = culprit
            twins = {name: pair for name, pair in twins.items() if name.startswith(f"{culprit}.")}
    return blamed


@dataclass(frozen=True)
class _Search:
    whole: Comparison
    call: Call
    trial: Trial
    in_full: bool

    def first_among(self, twins: dict[str, Twins]) -> str | None:
        """The first of the outermost of these submodules that differs, in the order of the reference's calls."""
        if not twins:
            return None
        expected = self._record(self.whole.reference, {name: pair[0] for name, pair in twins.items()})
        found = self._record(self.whole.candidate, {name: pair[1] for name, pair in twins.items()})
        for name, entries in expected.items():
            if any(self._differs(twins[name], *both) for both in zip(entries, found.get(name, []), strict=False)):
                return name
        return None

    def _record(self, side: Side, modules: dict[str, nn.Module]) -> dict[str, list[_Entry]]:
        """The arguments of the outermost calls to those modules."""
        entries: dict[str, list[_Entry]] = {}
        running: list[str] = []

        def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not running and len(entries.setdefault(name, [])) < MAX_CALLS:
                entries[name].append(_Entry(detached(fresh_copy(Call(*args, **kwargs))), generators.get_state()))
            running.append(name)

        def leave(*_: Any) -> None:
            running.pop()

        with ExitStack() as hooks, suppress(Exception):  # What a failing side did first is still of use.
            for name, part in modules.items():
                hooks.enter_context(
                    part.register_forward_pre_hook(partial(enter, name), prepend=True, with_kwargs=True)
                )
                hooks.enter_context(part.register_forward_hook(leave, always_call=True))
            trace(side, self.call, replace(self.trial, backward="none"))
        return entries

    def _differs(self, twins: Twins, expected: _Entry, found: _Entry) -> bool:
        """Whether the twins differ on both sides' arguments, which may encode the same mask in different ways."""
        self.whole.reference.state.restore()
        reference = Side(twins[0])
        self.whole.candidate.state.restore()
        candidate = Side(twins[1])
        weights, judge = match_weights(reference, candidate, "own"), Judge(self.whole.judge.tolerance)
        comparison = Comparison(reference, candidate, weights, judge, self.whole.precision)
        with generators.forked():
            generators.set_state(expected.generator_state)
            return all(self._differs_on(comparison, call) for call in _descriptions(expected.call, found.call))

    def _differs_on(self, comparison: Comparison, call: Call) -> bool:
        """Only the outputs that both give count: attention returns its weights, unless it is fused."""
        trial = replace(self.trial, method=None, select=None)
        try:
            sides = comparison.reference, comparison.candidate
            outputs = [trace(side, call, replace(trial, backward="none")).values for side in sides]
            common = [
                p for p in outputs[0] if p.role == "output" and all(isinstance(x.get(p), Tensor) for x in outputs)
            ]

            def select(output: Any) -> list[Any]:
                return list(map(flatten("output", "output", comparable(output)).get, common))

            return bool(comparison.compare(call, replace(trial, select=select), in_full=self.in_full).difference)
        except Exception:  # One side rejects these arguments, so the other set of arguments decides.
            return True


def _descriptions(expected: Call, found: Call) -> Iterator[Call]:
    """The reference's arguments, and then the candidate's with the reference's floats in them."""
    yield expected
    theirs = named_inputs(expected)

    def same_numbers(leaf: Any, path: str) -> Any:
        other = theirs.get(path)
        is_alike = isinstance(leaf, Tensor) and isinstance(other, Tensor) and leaf.shape == other.shape
        return other if is_alike and leaf.is_floating_point() else leaf

    yield map_inputs(same_numbers, found)
