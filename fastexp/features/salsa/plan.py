"""The sizes that follow from SALSA's settings."""

from typing import NamedTuple

NO_DIRECTION_BELOW = 1e-9
"""Of a unit eigenvector's products. Less is rounding, as when only one channel has a signal."""


class Plan(NamedTuple):
    n_whole: int
    """The bins, from 1, that get a column each."""
    n_averaged: int
    """The columns after those, each for eight bins."""
    bins: range
    """Those that get directions, which go to the columns from 0."""
    is_foa: bool
    radians_per_metre: float
    """In bin 1."""
