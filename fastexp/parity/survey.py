"""What a check has to find out by calling the sides: their parameters, and which inputs they differentiate."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.parity.running.arithmetic import Arithmetic
from fastexp.parity.running.calls import Call, map_inputs, named_inputs, needs_gradient
from fastexp.parity.running.sides import Side
from fastexp.parity.running.traces import Trial, quietly, trace
from fastexp.support.errors import ArgumentError

EXTRA_COMPILATIONS = 64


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
        reference, candidate = (Side(function, named_inputs(call).values()) for function in functions)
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
        leaves, used = trace(side, call, trial).leaves if trial.gradients else [], None
        if side.modules and side.modules != [side.function]:
            trace(side, call, trial, census := Arithmetic())
            used = census.tensors_read | {*map(id, leaves)}
        side.settle(used, leaves)
        stack.callback(side.state.restore)
    side.state.restore()


class InputGradients:
    """Chooses the inputs whose gradients are compared, for cases in which none requires one.

    It picks the float inputs that both sides differentiate. The first that the reference differentiates is always
    included, unless the candidate does not use autograd at all.
    """

    def __init__(self, sides: tuple[Side, Side], trial: Trial) -> None:
        self.not_compared: list[str] = []
        self.notes: list[str] = []
        self._sides, self._trial = sides, trial
        self._chosen: dict[tuple[str, ...], list[str]] = {}
        self._added: list[str] = []

    def choose(self, call: Call) -> Call:
        inputs = named_inputs(call)
        floats = tuple(path for path, leaf in inputs.items() if isinstance(leaf, Tensor) and leaf.is_floating_point())
        self._added = []
        if not self._trial.gradients or not floats or any(map(needs_gradient, inputs.values())):
            return call
        if floats not in self._chosen:
            expected = self._differentiated(self._sides[0], call, list(floats))
            found = self._differentiated(self._sides[1], call, expected) if expected else []
            lost = [path for path in expected[bool(found) :] if path not in found]
            if lost:
                self.not_compared.append(f"the gradient of {', '.join(lost)}, which only the reference gives")
                self.notes.append(f"If the gradient of {lost[0]} matters, set its requires_grad.")
            if unlike := [path for path in floats if path not in expected]:
                with quietly(), suppress(Exception):  # It need not accept inputs that require a gradient.
                    unreached = trace(self._sides[1], _requiring(call, unlike), self._trial).unreached
                    self.notes += [
                        f"Only the candidate gives {path} a gradient." for path in unlike if path not in unreached
                    ]
            self._chosen[floats] = [path for path in expected if path not in lost]
        self._added = self._chosen[floats]
        return _requiring(call, self._added)

    def was_added(self, path: str | None) -> bool:
        """Whether the last case's gradient at that path was chosen here, and not by the user."""
        return path in self._added

    def _differentiated(self, side: Side, call: Call, paths: list[str]) -> list[str]:
        asking = _requiring(call, paths)
        with quietly():
            with suppress(Exception):
                unreached = trace(side, asking, self._trial).unreached
                return [path for path in paths if path not in unreached]
            try:
                trace(side, asking, replace(self._trial, backward="none"))
            except Exception:  # It leaves autograd. If it fails without gradients too, the comparison shows that.
                return []
        return paths  # Its backward pass raises, and the comparison must report that.


def _requiring(call: Call, paths: list[str]) -> Call:
    def ask(leaf: Any, path: str) -> Any:
        if path not in paths:
            return leaf
        return (leaf.clone() if leaf.is_inference() else leaf.detach()).requires_grad_()

    return map_inputs(ask, call)
