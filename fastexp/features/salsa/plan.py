"""The sizes that follow from SALSA's settings."""

from typing import NamedTuple

NO_DIRECTION_BELOW = 1e-9
"""Smaller products of a unit eigenvector's components are rounding noise, as when only one channel has a signal."""


class Plan(NamedTuple):
    n_whole: int
    """How many bins, starting at bin 1, get a column each."""
    n_averaged: int
    """How many columns follow those, each the mean of eight bins."""
    bins: range
    """The bins that get directions, which are written starting at column 0."""
    is_foa: bool
    radians_per_metre: float
    """The phase difference per metre of path difference, in bin 1."""
