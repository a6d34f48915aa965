"""What differs between the years of the DCASE challenge."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastexp.metrics.seld.events import CARTESIAN, LAYOUTS, STEREO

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
