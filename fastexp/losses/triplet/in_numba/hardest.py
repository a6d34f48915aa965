"""Each anchor's hardest triplet, compiled for the CPU."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.kernels.jit import kernel, lesser, reordering_kernel
from fastexp.losses.triplet.in_numba import pairs
from fastexp.losses.triplet.in_numba.pairs import Floats, Geometry


@kernel
def find(
    geometry: Geometry,
    top: int,
    products: Floats,
    labels: NDArray[Any],
    tags: NDArray[Any],
    words: NDArray[np.uint64],
    flags: NDArray[np.uint8],
    bests: Floats,
    chosen: NDArray[np.int64],
) -> None:
    """Update each anchor's hardest positive and negative in `chosen`, from the upper triangle's rows from `top` on.

    A pair is measured exactly only if the product's error bound lets it be the hardest. Ties go to the first row.
    `words` is `flags` as uint64, to skip eight zeros at once. `tags` are narrowed labels, whose collisions are safe.
    `bests` holds the hardness of both chosen rows, and an upper bound on the squared distance to the nearest negative.
    """
    points, norms, _ = geometry
    nears, fars, ceilings = bests[0], bests[1], bests[2]
    error = products.dtype.type((points.shape[1] + 8) * np.finfo(products.dtype).eps)
    for a in range(top, top + len(products)):
        _lower_ceilings(products[a - top, a:], norms[0, a:], norms[1, a:], tags[a:], error, ceilings[a:])

    for a in range(top, top + len(products)):
        words[(len(labels) - a) // 8] = 0
        _flag(products[a - top, a:], norms[0, a:], tags[a:], error, ceilings[a:], flags)
        for word in range((len(labels) - a) // 8 + 1):
            for k in range(8 * word, 8 * word + 8 * (words[word] != 0)):
                j = a + k
                if not flags[k] or j == a:
                    continue
                if labels[j] != labels[a]:
                    _offer(-pairs.square(geometry, a, j), a, j, fars, chosen[1])
                elif _at_most(products[a - top, j], norms, a, j, error) > min(nears[a], nears[j]):
                    _offer(pairs.square(geometry, a, j), a, j, nears, chosen[0])


@kernel
def merge(bests: Floats, chosen: NDArray[np.int64], into_bests: Floats, into_chosen: NDArray[np.int64]) -> None:
    """Add what `find` has found in other rows."""
    for side in range(2):
        for a in range(chosen.shape[1]):
            row, other = chosen[side, a], into_chosen[side, a]
            if row >= 0 and (other < 0 or (bests[side, a], -row) > (into_bests[side, a], -other)):
                into_bests[side, a], into_chosen[side, a] = bests[side, a], row


@kernel
def _at_most(product: float, norms: Floats, a: int, j: int, error: float) -> float:
    return float((1 + error) * (norms[0, a] + norms[0, j]) - 2 * product + norms[1, a] + norms[1, j])


@kernel
def _offer(hardness: float, a: int, j: int, best: Floats, chosen: NDArray[np.int64]) -> None:
    """Record row j as a's hardest partner, and a as j's, wherever the pair is harder than the best so far."""
    rounded = best.dtype.type(hardness)
    if chosen[a] < 0 or rounded > best[a]:
        best[a], chosen[a] = rounded, j
    if chosen[j] < 0 or rounded > best[j]:
        best[j], chosen[j] = rounded, a


@reordering_kernel
def _lower_ceilings(
    products: Floats, lengths: Floats, shortfalls: Floats, labels: NDArray[Any], error: float, ceilings: Floats
) -> None:
    """Tighten each row's upper bound on the squared distance to its nearest negative, using its pair with row 0."""
    kind = products.dtype.type
    label, own = labels[0], (kind(1) + error) * lengths[0] + shortfalls[0]
    lowest, never = ceilings[0], np.finfo(products.dtype).max
    for j in range(len(labels)):
        bound = own + (kind(1) + error) * lengths[j] + shortfalls[j] - kind(2) * products[j]
        bound = never if labels[j] == label else bound
        ceilings[j], lowest = lesser(bound, ceilings[j]), lesser(bound, lowest)
    ceilings[0] = lowest


@reordering_kernel
def _flag(
    products: Floats, lengths: Floats, labels: NDArray[Any], error: float, ceilings: Floats, flags: NDArray[np.uint8]
) -> None:
    """Flag row 0's positives, and each negative that could be row 0's nearest or have row 0 as its own nearest."""
    kind = products.dtype.type
    label, own, ceiling = labels[0], (kind(1) - error) * lengths[0], ceilings[0]
    for j in range(len(labels)):
        bound = own + (kind(1) - error) * lengths[j] - kind(2) * products[j]
        flags[j] = (labels[j] == label) | (bound <= ceiling) | (bound <= ceilings[j])


@kernel
def score(geometry: Geometry, chosen: NDArray[np.int64], margin: float, gradient: Floats, sums: Floats) -> None:
    for a in range(chosen.shape[1]):
        positive, negative = chosen[0, a], chosen[1, a]
        if positive < 0 or negative < 0:
            continue
        near, far = pairs.distance(geometry, a, positive), pairs.distance(geometry, a, negative)
        if math.isnan(margin):
            (loss, slope), is_active = pairs.softplus(near - far), True
        else:
            is_active = near - far + margin > 0
            loss, slope = max(near - far + margin, 0), 1.0 if is_active else 0.0
        pairs.pull(geometry, a, positive, near, slope, gradient)
        pairs.pull(geometry, a, negative, far, -slope, gradient)
        pairs.add(sums, loss, 1, is_active, near, far)
