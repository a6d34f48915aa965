"""The settings for cutting and augmenting windows. Changing them does not rebuild the store."""

import math
from dataclasses import dataclass
from typing import get_args

from fastexp.datasets.seld.targets import Collisions
from fastexp.metrics.seld.events import FRAMES_PER_S
from fastexp.support.errors import ArgumentError, check_choice, check_range

MAX_WINDOW_S = 600


@dataclass(frozen=True)
class Sampling:
    """Window lengths and hop in 100 ms label frames, and the probability of each augmentation."""

    window: int
    hop: int
    eval_window: int
    collisions: Collisions
    channel_swap: float
    frequency_shift: float
    cutout: float

    def __post_init__(self) -> None:
        check_choice("collisions", self.collisions, get_args(Collisions))
        for name in ("channel_swap", "frequency_shift", "cutout"):
            check_range(name, getattr(self, name), at_least=0, at_most=1)


def label_frames(name: str, seconds: float) -> int:
    check_range(name, seconds, at_least=1 / FRAMES_PER_S, at_most=MAX_WINDOW_S)
    if not math.isclose(n_frames := seconds * FRAMES_PER_S, round(n_frames)):
        raise ArgumentError(f"{name} must be a multiple of a label's 0.1 s, not {seconds}.")
    return round(n_frames)
