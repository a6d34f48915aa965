"""ADPIT on the CPU. Nearly all (frame, class) cells have at most one source, and so need no search."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import kernel
from fastexp.losses.adpit import MAPS

Floats = NDArray[Any]
_MAPS = np.array(MAPS)


def best_targets(tracks: Tensor, slots: Tensor) -> Tensor:
    target = tracks.new_empty(tracks.shape)
    _best_targets(tracks.detach().contiguous().numpy(), slots.contiguous().numpy(), _MAPS, target.numpy())
    return target


@kernel
def _best_targets(tracks: Floats, slots: Floats, maps: NDArray[np.int64], target: Floats) -> None:
    for frame in range(len(tracks)):
        output, given, chosen = tracks[frame], slots[frame], target[frame]
        for track in range(3):
            for axis in range(output.shape[1]):
                for c in range(output.shape[2]):
                    chosen[track, axis, c] = given[0, 0, c] * given[0, axis + 1, c]
        for c in range(output.shape[2]):
            if given[1, 0, c] != 0:
                _choose(output, given, c, 1, maps[1:7], chosen)
            elif given[3, 0, c] != 0:
                _choose(output, given, c, 3, maps[7:], chosen)


@kernel
def _choose(output: Floats, given: Floats, c: int, first_slot: int, maps: NDArray[np.int64], chosen: Floats) -> None:
    best, least = 0, math.inf
    for k in range(len(maps)):
        cost = 0.0
        for track in range(3):
            source = given[first_slot + maps[k, track]]
            for axis in range(output.shape[1]):
                cost += (output[track, axis, c] - source[0, c] * source[axis + 1, c]) ** 2
        if cost < least:
            best, least = k, cost
    for track in range(3):
        source = given[first_slot + maps[best, track]]
        for axis in range(output.shape[1]):
            chosen[track, axis, c] = source[0, c] * source[axis + 1, c]
