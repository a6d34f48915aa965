"""What differs between the years of the DCASE challenge, and the settings of windows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from fastexp.datasets.seld.targets import Collisions
from fastexp.metrics.seld.events import CARTESIAN, FRAMES_PER_S, LAYOUTS, STEREO
from fastexp.support.errors import ArgumentError, check_choice, check_range

Folds = Mapping[str, Sequence[int]]


class Year(NamedTuple):
    n_classes: int
    folds: Folds
    score_version: str
    scored_columns: Sequence[str]
    """What the baseline's scorer reads from a file of predictions."""
    axes: Sequence[str] = CARTESIAN
    """What the model predicts for each source."""


STARSS_FOLDS = {"train": [1, 2, 3], "val": [], "test": [4]}
YEARS = {
    2020: Year(14, {"train": [3, 4, 5, 6], "val": [2], "test": [1]}, "2021", LAYOUTS[7][:6]),
    2021: Year(12, {"train": [1, 2, 3, 4], "val": [5], "test": [6]}, "2021", LAYOUTS[7][:6]),
    2022: Year(13, STARSS_FOLDS, "2023", LAYOUTS[7][:6]),
    2023: Year(13, STARSS_FOLDS, "2023", LAYOUTS[7]),
    2024: Year(13, STARSS_FOLDS, "2024", LAYOUTS[7], (*CARTESIAN, "distance")),
    2025: Year(13, {"train": [1, 3], "val": [], "test": [4]}, "2025", STEREO, ("x", "y", "distance")),
}
USUAL_YEAR = 2023
"""For four-channel recordings that could be of several years."""
DISTANCE_YEAR, STEREO_YEAR = 2024, 2025


# The settings for cutting and augmenting windows. Changing them does not rebuild the store.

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
