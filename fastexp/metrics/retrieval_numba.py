"""Keeping each query's nearest rows while the gallery goes by in tiles that fit the processor's cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.kernels.jit import kernel

STRETCH = 128


@kernel
def keep_nearest(
    tile: NDArray[np.float32], first: int, own: NDArray[np.int64], least: NDArray[Any], columns: NDArray[np.int64]
) -> None:
    """Enter a tile's distances, which start at column `first`, into each row's ascending list. `own` is left out."""
    last = least.shape[1] - 1
    for row in range(len(tile)):
        for start in range(0, tile.shape[1], STRETCH):
            values, limit, has_nearer = tile[row, start : start + STRETCH], least[row, last], False
            for k in range(len(values)):  # Nearly always there is none, which this finds many at a time.
                has_nearer |= values[k] < limit
            for k in range(len(values) if has_nearer else 0):
                if values[k] < least[row, last] and first + start + k != own[row]:
                    place = last
                    while place and least[row, place - 1] > values[k]:
                        least[row, place], columns[row, place] = least[row, place - 1], columns[row, place - 1]
                        place -= 1
                    least[row, place], columns[row, place] = values[k], first + start + k
