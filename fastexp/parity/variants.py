"""The further calls of a check: other modes and backward passes, moved weights, changed inputs and submodules."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.parity.arithmetic import NOISE_PERIOD, Arithmetic, eager, is_label, nudged
from fastexp.parity.comparison import Comparison, Judge
from fastexp.parity.rounding import Outcome
from fastexp.parity.sides import (
    Call,
    Side,
    Snapshot,
    detached,
    forked_generators,
    fresh_copy,
    get_random_state,
    map_inputs,
    named_inputs,
    needs_gradient,
    set_random_state,
    submodules,
)
from fastexp.parity.traces import Backward, Trace, Trial, changes, kept, outputs_of, quietly, trace, variable_inputs
from fastexp.parity.values import (
    EXACT,
    Difference,
    Gap,
    Place,
    Values,
    as_tensor,
    comparable,
    find_difference,
    flatten,
    same_bits,
)
from fastexp.parity.weights import Named, match_weights
from fastexp.support.errors import ArgumentError

# The ways in which `check_pair` runs each case, and the state that each of them starts from.

BACKWARDS = {
    "strided": "with an upstream gradient that is not contiguous",
    "expanded": "with an expanded upstream gradient, as from .sum().backward()",
    "twice": "in a second backward pass",
    "interleaved": "with another call between the forward and the backward pass",
}


class CallMode(NamedTuple):
    gradients: bool
    training: bool | None = None
    """None is the mode that the modules were given in."""


class Variant(NamedTuple):
    mode: CallMode
    backward: Backward = "plain"
    poisoned: bool = False
    follows: CallMode | None = None
    """If set, the case is repeated from the state that a call in that mode left."""
    moved: bool = False
    """Whether the weights are updated in place first."""

    @property
    def is_extra(self) -> bool:
        """Whether this is more than the one plain call that each case gets in each mode."""
        return self != Variant(self.mode)

    def trial(self, given: Trial) -> Trial:
        backward: Backward = "none" if given.backward == "none" else self.backward
        is_derived = given.is_derived or self.moved
        return replace(given, gradients=self.mode.gradients, backward=backward, is_derived=is_derived)

    def describe(self, given: Trial) -> str:
        """Return words such as "in evaluation mode and without gradients". It is empty for the user's own call."""
        words = ["after an update of the weights"] if self.moved else ["on a repeated call"] if self.follows else []
        if self.mode.training is not None:
            words.append(f"in {'training' if self.mode.training else 'evaluation'} mode")
        if self.mode.gradients != given.gradients:
            words.append("without gradients")
        if self.backward != "plain":
            words.append(BACKWARDS[self.backward])
        if self.poisoned:
            words.append("with NaN in uninitialised memory")
        return " and ".join(words)


def modes(sides: tuple[Side, Side], gradients: bool) -> list[CallMode]:
    """List the modes to check, the caller's first. Without gradients, nothing is put into training mode."""
    trainings: list[bool | None] = [None]
    if all(side.modules for side in sides):  # A plain function has no mode to switch.
        training = all(side.is_in_evaluation_mode for side in sides if not side.is_traced)
        trainings += [training] if gradients or not training else []
    return [CallMode(on, training) for training in trainings for on in ([True, False] if gradients else [False])]


def extra_variants(all_modes: list[CallMode], *, has_backward: bool, has_state: bool) -> Iterator[Variant]:
    own, *others = all_modes
    backwards: list[Backward] = ["strided", "expanded", "twice"] if has_backward else []
    yield from (Variant(own, backward) for backward in backwards)
    yield Variant(own, "interleaved")
    yield Variant(own, poisoned=True)
    if has_state:  # A cache that one mode fills may be wrong for the next.
        yield from (Variant(mode, follows=own) for mode in all_modes if mode == own or not mode.gradients)
        yield from (Variant(own, follows=mode) for mode in others if not mode.gradients)


class Timelines:
    """The sides' state in each mode. It advances once per case, as in a loop, so extra calls never fill a cache."""

    def __init__(self, sides: tuple[Side, Side]) -> None:
        self._sides = sides
        self._first = self._started = self._states()
        self.has_changed = False
        """Whether any call has changed a side's state."""
        self._before: dict[CallMode, list[Snapshot]] = {}
        self._after: dict[CallMode, list[Snapshot]] = {}

    def start(self, variant: Variant) -> bool:
        """Put the sides into the state that the variant starts from. Returns whether an earlier call led there."""
        known = self._after.get(variant.follows) if variant.follows else self._before.get(variant.mode)
        for side, state in zip(self._sides, known or self._first, strict=True):
            side.state = state
        was_training = (variant.follows or variant.mode).training if known else None
        if variant.mode.training is not was_training:
            for side in self._sides:
                side.set_mode(variant.mode.training)
        self._started = self._states()
        return known is not None

    def keep(self, mode: CallMode) -> None:
        """Record the sides' state after the case's plain call in that mode."""
        self._after[mode] = self._states()
        self.has_changed |= not all(map(Snapshot.is_like, self._after[mode], self._started))

    def forget(self, mode: CallMode) -> None:
        del self._before[mode]

    def next_case(self) -> None:
        self._before |= self._after

    def _states(self) -> list[Snapshot]:
        return [side.state for side in self._sides]


# What a check has to find out by calling the sides: their parameters, and which inputs they differentiate.

EXTRA_COMPILATIONS = 64
FOR_INFERENCE = "If the candidate is for inference only, call check_pair under torch.no_grad()."
WHICH_MATTER = "If that input's gradient does not matter, set requires_grad on those whose does."


def check_functions(**functions: Any) -> None:
    """Refuse what cannot be called. Only `select` may be None."""
    for name, function in functions.items():
        if isinstance(function, Optimizer):
            raise ArgumentError(f"{name} is an optimizer. Use fastexp.check_optimizers.")
        if not callable(function) and not (name == "select" and function is None):
            raise ArgumentError(f"{name} must be a function or a module, not a {type(function).__name__}.")


@contextmanager
def surveyed(functions: tuple[Any, Any], call: Call, trial: Trial) -> Iterator[tuple[Side, Side]]:
    """Yield the two sides, ready to be compared. Afterwards their modules are as they were."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(trial.gradients))  # Leaving inference mode turns it on.
        stack.enter_context(_room_to_compile())
        reference = Side(functions[0], named_inputs(call).values())
        candidate = Side(functions[1], named_inputs(call).values(), twin=reference)
        for side in (reference, candidate):
            _survey(side, call, trial, stack)
        yield reference, candidate


@contextmanager
def _room_to_compile() -> Iterator[None]:
    """Raise dynamo's recompile limit, since each mode recompiles and code past the limit stays eager for good.

    Afterwards the limit stays higher by the number of compilations that the check caused.
    """
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        yield
        return
    limit, frames = dynamo.config.cache_size_limit, dynamo.utils.counters["frames"]
    n_compiled, dynamo.config.cache_size_limit = frames["total"], limit + EXTRA_COMPILATIONS
    try:
        yield
    finally:
        dynamo.config.cache_size_limit = limit + max(min(frames["total"] - n_compiled, EXTRA_COMPILATIONS), 0)


def _survey(side: Side, call: Call, trial: Trial, stack: ExitStack) -> None:
    """Find the parameters that the side really uses, and have `stack` restore the side's state when it closes."""
    stack.callback(side.state.restore)
    if isinstance(side.function, nn.Module) and not trial.gradients:
        return
    with quietly(), suppress(Exception):  # The comparison will meet the same exception.
        leaves, used = trace(side, call, replace(trial, backward="none")).leaves if trial.gradients else [], None
        if side.modules and side.modules != [side.function]:
            trace(side, call, trial, census := Arithmetic())
            used = census.tensors_read | {*map(id, leaves)}
        side.settle(used, leaves)
        stack.callback(side.state.restore)
    side.state.restore()


class InputGradients:
    """Chooses the inputs whose gradients are compared, for cases in which none requires one.

    It picks the float inputs that the reference differentiates. If the candidate loses one of those gradients, that is
    a difference. It is a gap if the candidate runs outside autograd, or if the input looks like labels or a mask.
    """

    def __init__(self, sides: tuple[Side, Side], trial: Trial) -> None:
        self.gaps: list[Gap] = []
        self.notes: list[str] = []
        self.added: list[str] = []
        """The paths of the last case's inputs whose gradients were asked for here, and not by the user."""
        self._sides, self._trial = sides, trial
        self._chosen: dict[tuple[str, ...], list[str]] = {}

    def choose(self, call: Call) -> Call:
        inputs = named_inputs(call)
        floats = tuple(
            path for path, x in inputs.items() if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        )
        self.added = []
        if not self._trial.gradients or not floats or any(map(needs_gradient, inputs.values())):
            return call
        if floats not in self._chosen:
            with quietly():
                self._chosen[floats] = self._choose(call, list(floats))
        self.added = self._chosen[floats]
        return _requiring(call, self.added)

    def without_added(self, call: Call) -> Call:
        return map_inputs(lambda leaf, path: leaf.detach() if path in self.added else leaf, call)

    def _choose(self, call: Call, floats: list[str]) -> list[str]:
        reference, candidate = self._sides
        offered, expected = _accepted(reference, call, floats, self._trial)
        accepted, found = _accepted(candidate, call, offered, self._trial)
        if accepted != offered:  # If only its backward pass raises, the comparison must report that.
            accepted = _accepted(candidate, call, offered, replace(self._trial, backward="none"))[0]
        elif not any(isinstance(leaf, Tensor) for place, leaf in found.values.items() if place.role == "output"):
            accepted = []
        else:
            inputs = named_inputs(call)
            is_data = {path: inputs[path].is_complex() or not is_label(inputs[path]) for path in offered}
            accepted = [p for p in offered if is_data[p] or _has_gradient(found, p) or not any(is_data.values())]
        wanted = [path for path in offered if _has_gradient(expected, path)]
        if lost := [path for path in wanted if path not in accepted]:
            words = f"the gradient of {', '.join(lost)}, which only the reference gives"
            self.gaps.append(Gap(words, "gradients", WHICH_MATTER if accepted else FOR_INFERENCE))
        extra = [path for path in accepted if _has_gradient(found, path) and path not in expected.reached]
        self.notes += [f"Only the candidate gives {path} a gradient." for path in extra]
        return [path for path in accepted if path in expected.reached]


def _accepted(side: Side, call: Call, paths: list[str], trial: Trial) -> tuple[list[str], Trace]:
    """Return as many of the paths as may require a gradient without making the side raise, and that run."""
    with suppress(Exception):
        return paths, trace(side, _requiring(call, paths), trial) if paths else Trace()
    accepted, run = list[str](), Trace()
    if len(paths) == 1:
        return accepted, run
    for path in paths:
        with suppress(Exception):
            run = trace(side, _requiring(call, [*accepted, path]), trial)
            accepted.append(path)
    return accepted, run


def _has_gradient(run: Trace, path: str) -> bool:
    return path in run.reached and bool(run.values[Place("gradient", path)].to_dense().any())


def _requiring(call: Call, paths: list[str]) -> Call:
    def ask(leaf: Any, path: str) -> Any:
        if path not in paths:
            return leaf
        return (leaf.clone() if leaf.is_inference() else leaf.detach()).requires_grad_()

    return map_inputs(ask, call)


# Moving the weights as training would. A new layer's ones and zeros hide faults, and so do fixed weights.

MOVE, ZEROS_MOVE = 0.2, 0.05
"""Each weight moves by up to this share of itself, and a tensor of zeros by up to this much."""


class Update:
    """One in-place update of both sides' weights, to equal values. Make it while the sides are in their first state."""

    def __init__(self, comparison: Comparison, call: Call, trial: Trial) -> None:
        self._comparison, self._call, self._trial = comparison, call, trial
        candidate = comparison.candidate
        self._first, weights = candidate.state.weights(), candidate.parameters()
        names = [name for name, x in weights.items() if comparison.weights.are_alike and _can_move(x)]
        if trial.gradients:
            self.names = [name for name in names if weights[name].requires_grad]
            return
        # For inference, a candidate may keep weights that it has folded into others, and no longer reads.
        constants, census = [name for name in names if self._first[name].min() == self._first[name].max()], Arithmetic()
        with quietly(), suppress(Exception):
            if constants:
                trace(candidate, call, trial, census)
        self.names = [name for name in constants if id(weights[name]) in census.tensors_read]

    @cached_property
    def _moved(self) -> Named:
        return {name: _moved(self._first[name], zlib.crc32(name.encode()) % NOISE_PERIOD) for name in self.names}

    def apply(self, training: bool | None, *, has_state: bool) -> None:
        """Move the weights, and leave the sides in that mode."""
        # As in a loop, a call in training mode comes first, which may clear a cache.
        sides = self._comparison.reference, self._comparison.candidate
        trains = self._trial.gradients and has_state
        if trains:
            for side in sides:
                self._call_in_training_mode(side)
        sides[1].state = sides[1].state.with_weights(self._moved)
        self._comparison.share_weights()
        if trains:
            for side in sides:
                side.set_mode(training)

    def _call_in_training_mode(self, side: Side) -> None:
        with quietly(), suppress(Exception):
            side.set_mode(True)
            trace(side, self._call, replace(self._trial, backward="none"))
            side.state = side.snapshot()


def _can_move(weight: Tensor) -> bool:
    is_plain = type(weight.data) is Tensor and weight.layout == torch.strided and weight.numel() > 0
    return is_plain and weight.is_floating_point() and weight.itemsize > 1


def _moved(weight: Tensor, offset: int) -> Tensor:
    # Signs and scattered zeros stay, since a variance must be positive and padding has a row of zeros.
    if weight.any():
        return nudged(weight, MOVE, offset)
    return (nudged(torch.ones_like(weight), 0.5, offset) - 1) * (2 * ZEROS_MOVE)


# Detecting a stale cache: a candidate that returns the same output after its inputs have changed.


def find_stale_output(comparison: Comparison, call: Call, trial: Trial, untouched: Snapshot) -> Outcome:
    """Change the inputs in place, one at a time. `untouched` is the candidate's state before its first call.

    Only outputs that stay the same bit for bit are judged, since the candidate need not be right on the new values.
    """
    candidate, own = comparison.candidate, detached(fresh_copy(call), gradients=False)
    paths = variable_inputs(own, trial, masks=True)

    def outputs() -> Values:
        with forked_generators(), torch.no_grad(), quietly():
            return {place: kept(leaf) for place, leaf in outputs_of(candidate, own, trial).items()}

    def disagreement(found: Values) -> Difference | None:
        with quietly():
            expected = trace(comparison.reference, own, trial)
        found = {place: found.get(place, leaf) for place, leaf in expected.values.items()}
        evidence = comparison.evidence(own, trial, expected.values, found, expected.draws)
        difference = comparison.judge(evidence, in_full=False).difference
        candidate.state.restore_for_a_call()
        return difference if difference and difference.kind != "formula" else None

    if not paths:
        return Outcome()
    candidate.state.restore_for_a_call()
    previous = outputs()
    for path in changes(own, paths, 0.75):  # noqa: B007
        latest = outputs()
        frozen = {
            place: leaf for place, leaf in latest.items() if leaf is not None and _equal(leaf, previous.get(place))
        }
        if frozen and (difference := disagreement(frozen)):
            break
        previous = latest
    else:
        return Outcome()

    # The input may just be redundant, like a weight beside its packed copy. Any of three tests shows a stale cache.
    untouched.restore_for_a_call()
    afresh = outputs()
    depends_on_history = any(not _equal(leaf, afresh.get(place)) for place, leaf in frozen.items())
    list(changes(own, paths, 0.6))
    latest = {place: leaf for place, leaf in outputs().items() if place in frozen}
    ignores_all_inputs = all(_equal(leaf, latest.get(place)) for place, leaf in frozen.items())
    if depends_on_history or ignores_all_inputs or not disagreement(latest):
        sentence = f"the candidate remembers its result: {difference.path} stayed the same after {path} had changed"
        return Outcome(difference.reworded(sentence, "stale"))
    return Outcome(notes=[f"The reference's {difference.path} changes with {path}, and the candidate's does not."])


def _equal(a: Any, b: Any) -> bool:
    first, second = as_tensor(a), as_tensor(b)
    return not find_difference("", a, b, EXACT) if first is None or second is None else same_bits(first, second)


# Which submodule is to blame: the first that differs when both sides give it equal inputs.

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

    search, blamed = _Search(comparison, call, comparison.with_masks(trial), in_full=difference.kind == "formula"), None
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
        """Return the first of the outermost of these submodules that differs, in the order of the reference's calls."""
        if not twins:
            return None
        expected = self._record(self.whole.reference, {name: pair[0] for name, pair in twins.items()})
        found = self._record(self.whole.candidate, {name: pair[1] for name, pair in twins.items()})
        for name, entries in expected.items():
            if any(self._differs(twins[name], *both) for both in zip(entries, found.get(name, []), strict=False)):
                return name
        return None

    def _record(self, side: Side, modules: dict[str, nn.Module]) -> dict[str, list[_Entry]]:
        """Return the arguments of the outermost calls to those modules."""
        entries: dict[str, list[_Entry]] = {}
        running: list[str] = []

        def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not running and len(entries.setdefault(name, [])) < MAX_CALLS:
                entries[name].append(_Entry(detached(fresh_copy(Call(*args, **kwargs))), get_random_state()))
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
        """Return whether the twins differ on both sides' arguments, which may encode one mask in two ways."""
        self.whole.reference.state.restore()
        reference = Side(twins[0])
        self.whole.candidate.state.restore()
        candidate = Side(twins[1])
        weights, judge = match_weights(reference, candidate, "own"), Judge(self.whole.judge.tolerance)
        comparison = Comparison(reference, candidate, weights, judge, self.whole.precision)
        with forked_generators():
            set_random_state(expected.generator_state)
            return all(self._differs_on(comparison, call) for call in _descriptions(expected.call, found.call))

    def _differs_on(self, comparison: Comparison, call: Call) -> bool:
        # Only the outputs that both give count: attention returns its weights, unless it is fused.
        trial = replace(self.trial, method=None, select=None, is_derived=True)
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
    """Yield the reference's arguments, and then the candidate's with the reference's floats in them."""
    yield expected
    theirs = named_inputs(expected)

    def same_numbers(leaf: Any, path: str) -> Any:
        other = theirs.get(path)
        is_alike = isinstance(leaf, Tensor) and isinstance(other, Tensor) and leaf.shape == other.shape
        return other if is_alike and leaf.is_floating_point() else leaf

    yield map_inputs(same_numbers, found)
