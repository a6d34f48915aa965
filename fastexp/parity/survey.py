"""What a check has to find out by calling the sides: their parameters, and which inputs they differentiate."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.parity.difference import Gap, Place
from fastexp.parity.running.arithmetic import Arithmetic, is_label
from fastexp.parity.running.calls import Call, map_inputs, named_inputs, needs_gradient
from fastexp.parity.running.sides import Side
from fastexp.parity.running.traces import Trace, Trial, quietly, trace
from fastexp.support.errors import ArgumentError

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
    """The two sides, ready to be compared. Afterwards their modules are as they were."""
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
    """As many of the paths as may require a gradient without making the side raise, and that run."""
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
