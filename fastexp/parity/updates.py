"""Moving the weights as training would. A new layer's ones and zeros hide faults, and so do fixed weights."""

import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fastexp.parity.comparison import Comparison
from fastexp.parity.running.arithmetic import NOISE_PERIOD, Arithmetic, nudged
from fastexp.parity.running.calls import Call
from fastexp.parity.running.sides import Side
from fastexp.parity.running.traces import Trial, quietly, trace
from fastexp.parity.running.weights import Named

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
        """Leaves the sides in that mode. As in a loop, a call in training mode comes first, which may clear a cache."""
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
    """Signs and scattered zeros stay, since a variance must be positive and padding has a row of zeros."""
    if weight.any():
        return nudged(weight, MOVE, offset)
    return (nudged(torch.ones_like(weight), 0.5, offset) - 1) * (2 * ZEROS_MOVE)
