"""Running A, B and two probes of A side by side. The others start each step from A's weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor

from fastexp.ab.layout import Layout, Link, Side
from fastexp.ab.processes import Running, Script, Workspace
from fastexp.ab.recorder.messages import Message, Step, Tensors
from fastexp.parity.values import coarsest
from fastexp.support.machine import usable_cores

COARSE_ULPS = 64
"""A probe moves each float32 weight this far, so that it flips any ReLU or maximum that B's rounding flips."""
N_RUNS = 4

Ranks = list[Step]
"""One step of each of a run's ranks, in their order."""


class Round(NamedTuple):
    """One step of every run. After a script's last step, it has what followed that one."""

    a: Ranks
    b: Ranks
    probes: tuple[Ranks, Ranks]
    has_stepped: tuple[bool, ...]
    """For A, B and the probes."""
    met: list[tuple[Link, Tensor, Tensor]]
    """The parameters that were first used in this step, with A's and B's values then."""


class Lockstep(ExitStack):
    """An iterator of rounds. Only one is held at a time.

    Args:
        precision: A dtype whose rounding B is allowed.
        in_float32: Whether autocast and TF32 are turned off.
    """

    def __init__(self, a: Script, b: Script, space: Workspace, precision: torch.dtype, *, in_float32: bool) -> None:
        super().__init__()
        self.layout = Layout()
        self.weights: Tensors = {}
        """A's, at the start of the step."""
        self.precision = precision
        self.weights_dtype = torch.float64
        """The coarsest on either side."""
        self.fixed: tuple[set[str], set[str]] = set(), set()
        """A's and B's parameters that are frozen or were loaded."""
        self._starts: list[tuple[int, list[str]] | None] = [None, None]
        self._met: list[tuple[Link, Tensor, Tensor]] = []
        how, threads = "" if in_float32 else " as written", usable_cores(N_RUNS)
        self._a, self._b, *self._probes = (
            self.enter_context(Running(script, label + how, space, threads, leads=label == "A", in_float32=in_float32))
            for script, label in [(a, "A"), (b, "B"), (a, "Probe 1 of A"), (a, "Probe 2 of A")]
        )

    @property
    def shake(self) -> float:
        eps = torch.finfo(self.precision).eps
        return eps * COARSE_ULPS if self.precision.itemsize >= 4 else eps

    @property
    def may_draw_other_weights(self) -> bool:
        """Whether B has made other layers, in another order, or from another state of the generator."""
        return self._starts[0] != self._starts[1]

    def __iter__(self) -> Iterator[Round]:
        while True:
            a, a_stepped = _collect(self._a, self._answer_a)
            new = a[0]["weights"] if a else {}
            gradients = a[0]["gradients"] if a and a[0]["settings"] else {}
            b, b_stepped = _collect(self._b, lambda message: self._answer_b(message, gradients, new))  # noqa: B023
            if not (b and b[0]["settings"]):  # An update by hand uses its own gradients, so the probes do too.
                gradients = {}
            (up, up_stepped), (down, down_stepped) = (
                _collect(probe, lambda message: self._answer_probe(message, gradients, new, sign))  # noqa: B023
                for probe, sign in zip(self._probes, (1, -1), strict=True)
            )
            met, self._met = self._met, []
            yield Round(a, b, (up, down), stepped := (a_stepped, b_stepped, up_stepped, down_stepped), met)
            if not all(stepped):
                return
            self.weights |= new

    def _answer_a(self, message: Message) -> Message:
        if message["kind"] == "weights":
            self.weights |= message["tensors"]
            self._meet(0, message)
        return {}

    def _answer_b(self, message: Message, gradients: Tensors, new: Tensors) -> Message:
        layout = self.layout
        if message["kind"] == "weights":
            self._meet(1, message)
            return {"tensors": layout.for_b(self.weights, layout.touching(1, message["tensors"]))}
        if message["kind"] == "gradients":
            links = [link for link in layout.touching(1, {*message["names"]}) if {*link.names[0]} <= gradients.keys()]
            given = layout.for_b(gradients, links)
            return {"tensors": {name: given[name] for name in message["names"] if name in given}}
        return {"tensors": layout.for_b(self.weights | new, layout.touching(0, new))}

    def _answer_probe(self, message: Message, gradients: Tensors, new: Tensors, sign: int) -> Message:
        if message["kind"] == "weights":
            tensors = {name: self.weights[name] for name in message["tensors"] if name in self.weights}
        elif message["kind"] == "gradients":
            tensors = {name: gradients[name] for name in message["names"] if name in gradients}
        else:
            tensors = new
        return {"tensors": tensors, "shake": sign * self.shake}

    def _meet(self, side: Side, message: Message) -> None:
        weights = message["tensors"]
        self.fixed[side].update(message["fixed"])
        self._starts[side] = self._starts[side] or (message["random_state"], list(weights))
        floats = [weight.dtype for weight in weights.values() if weight.is_floating_point()]
        self.weights_dtype = coarsest([self.weights_dtype, *floats])
        self.precision = coarsest([self.precision, self.weights_dtype])
        self._met += self.layout.meet(side, weights)


def _collect(run: Running, answer: Callable[[Message], Message]) -> tuple[Ranks, bool]:
    """Serve a run until each rank has ended its step. If the script ends first, return what followed its last."""
    steps, ends = dict[Connection, Step](), dict[int, Step]()
    while received := run.receive(ignoring=steps):
        connection, message = received
        run.answer(connection, {} if message["kind"] == "end" else answer(message))
        if message["kind"] == "end":  # A shell script may go on to another program.
            ends[message["step"]["rank"]] = message["step"]
        elif message["kind"] == "step":
            steps[connection] = message["step"]
            if len(steps) == message["step"]["n_ranks"]:
                return sorted(steps.values(), key=lambda step: step["rank"]), True
    return [ends[rank] for rank in sorted(ends)], False
