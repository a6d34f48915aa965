"""The ways in which `check_pair` runs each case, and the state that each of them starts from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fastexp.parity.running.sides import Side
from fastexp.parity.running.state import Snapshot
from fastexp.parity.running.traces import Backward, Trial

BACKWARDS = {
    "strided": "with an upstream gradient that is not contiguous",
    "expanded": "with an expanded upstream gradient, as from .sum().backward()",
    "twice": "in a second backward pass",
    "interleaved": "with another call between the forward and the backward pass",
}


class Mode(NamedTuple):
    gradients: bool
    training: bool | None = None
    """None is the mode that the modules were given in."""


class Variant(NamedTuple):
    mode: Mode
    backward: Backward = "plain"
    poisoned: bool = False
    follows: Mode | None = None
    """If set, the case is repeated from the state that a call in that mode left."""
    moved: bool = False
    """Whether the weights are updated in place first."""

    @property
    def is_extra(self) -> bool:
        """Whether this is more than the one plain call that each case gets in each mode."""
        return self != Variant(self.mode)

    def trial(self, given: Trial) -> Trial:
        return replace(
            given, gradients=self.mode.gradients, backward="none" if given.backward == "none" else self.backward
        )

    def describe(self, given: Trial) -> str:
        """Such as "in evaluation mode and without gradients". It is empty for the user's own call."""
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


def modes(sides: tuple[Side, Side], gradients: bool) -> list[Mode]:
    """List the modes to check, the caller's first. Without gradients, nothing is put into training mode."""
    trainings: list[bool | None] = [None]
    if all(side.modules for side in sides):  # A plain function has no mode to switch.
        training = all(side.is_in_evaluation_mode for side in sides if not side.is_traced)
        trainings += [training] if gradients or not training else []
    return [Mode(on, training) for training in trainings for on in ([True, False] if gradients else [False])]


def extra_variants(all_modes: list[Mode], *, has_backward: bool, has_state: bool) -> Iterator[Variant]:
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
        self._before: dict[Mode, list[Snapshot]] = {}
        self._after: dict[Mode, list[Snapshot]] = {}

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

    def keep(self, mode: Mode) -> None:
        """Record the sides' state after the case's plain call in that mode."""
        self._after[mode] = self._states()
        self.has_changed |= not all(map(Snapshot.is_like, self._after[mode], self._started))

    def forget(self, mode: Mode) -> None:
        del self._before[mode]

    def next_case(self) -> None:
        self._before |= self._after

    def _states(self) -> list[Snapshot]:
        return [side.state for side in self._sides]
