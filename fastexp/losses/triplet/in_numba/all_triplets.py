"""All triplets, or the semi-hard ones, compiled for the CPU: each positive sweeps over its anchor's negatives."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.kernels.elementary import exp, log1p
from fastexp.kernels.jit import kernel, reordering_kernel
from fastexp.losses.triplet.in_numba import pairs
from fastexp.losses.triplet.in_numba.pairs import Floats, Geometry

NEAR = 1 / 16
"""Below this fraction of the two squared norms, a squared distance from the product has lost over four bits."""
TILE = 16


@reordering_kernel
def _sweep_hinge(near: float, fars: Floats, margin: float, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    """One positive against all negatives, which are the finite `fars`. Returns the positive's slope."""
    kind = fars.dtype.type
    zero, one, reach = kind(0), kind(1), kind(margin)
    lowest, highest = (zero, reach) if is_semihard else (kind(-math.inf), np.finfo(fars.dtype).max)
    loss = n_mined = n_active = total_far = zero
    for j in range(len(fars)):
        gap = fars[j] - near
        is_mined = (gap > lowest) & (gap <= highest)
        is_active = is_mined & (gap < reach)
        loss += reach - gap if is_active else zero
        total_far += fars[j] if is_mined else zero
        n_mined += one if is_mined else zero
        n_active += one if is_active else zero
        slopes[j] -= one if is_active else zero
    pairs.add(sums, loss, n_mined, n_active, near, total_far)
    return float(n_active)


@reordering_kernel
def _sweep_soft_in_float32(near: Any, fars: Floats, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    """`_sweep_soft`, vectorised."""
    zero, one = np.float32(0), np.float32(1)
    lowest = near if is_semihard else np.float32(-math.inf)
    loss = total_slope = total_far = n_mined = zero
    for j in range(len(fars)):
        is_mined, gap = (fars[j] > lowest) & (fars[j] < np.float32(math.inf)), near - fars[j]
        small = exp(zero, abs(gap))
        slope = (one if gap > zero else small) / (one + small) if is_mined else zero
        loss += (gap if gap > zero else zero) + log1p(small) if is_mined else zero
        total_far += fars[j] if is_mined else zero
        n_mined += one if is_mined else zero
        total_slope += slope
        slopes[j] -= slope
    pairs.add(sums, loss, n_mined, n_mined, near, total_far)  # type: ignore[arg-type]
    return float(total_slope)


@kernel
def _sweep_soft(near: float, fars: Floats, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    loss = total_slope = total_far = 0.0
    n_mined = 0
    for j in range(len(fars)):
        if fars[j] < math.inf and (fars[j] > near or not is_semihard):
            value, slope = pairs.softplus(near - fars[j])
            loss, total_slope, total_far, n_mined = loss + value, total_slope + slope, total_far + fars[j], n_mined + 1
            slopes[j] -= slope
    pairs.add(sums, loss, n_mined, n_mined, near, total_far)
    return total_slope


@kernel
def score(
    geometry: Geometry,
    top: int,
    products: Floats,
    labels: NDArray[Any],
    margin: float,
    is_semihard: bool,
    space: tuple[Floats, NDArray[np.uint64], NDArray[np.uint8], NDArray[np.int64]],
    gradient: Floats,
    sums: Floats,
) -> None:
    """Near pairs add to `gradient`. For the rest, products[a - top, j] becomes the factor of x_a - x_j in a's gradient.

    Positives and near rows are few, and are flagged. `words` is `flags` as uint64, to skip eight zeros at once.
    """
    scratch, words, flags, flagged = space
    distances, fars, slopes, slack = scratch[0], scratch[1], scratch[2], scratch[3]
    lengths, shortfalls, kind = geometry[1][0], geometry[1][1], products.dtype.type
    is_cosine, n_rows = geometry[2], len(labels)
    for a in range(top, top + len(products)):
        row, label, length, shortfall = products[a - top], labels[a], lengths[a], shortfalls[a]
        for j in range(n_rows):
            square = length + lengths[j] - kind(2) * row[j] + shortfall + shortfalls[j]
            slack[j] = square - kind(NEAR) * (length + lengths[j])
            fars[j] = square / kind(2) if is_cosine else np.sqrt(square)
        for j in range(n_rows):
            flags[j] = (slack[j] <= 0) | (labels[j] == label)
        for j in range(n_rows):
            distances[j], slopes[j] = fars[j], 0
        n_flagged = 0
        for word in range(len(words)):
            for j in range(8 * word, 8 * word + 8 * (words[word] != 0)):
                if flags[j]:
                    flagged[n_flagged] = j
                    n_flagged += 1
        for j in flagged[:n_flagged]:
            if slack[j] <= 0:
                distances[j] = pairs.distance(geometry, a, j)
            fars[j] = kind(math.inf) if labels[j] == label else distances[j]

        for p in flagged[:n_flagged]:
            if labels[p] == label and p != a:
                if math.isnan(margin) and fars.itemsize == 4:
                    slopes[p] = _sweep_soft_in_float32(distances[p], fars, is_semihard, slopes, sums)
                elif math.isnan(margin):
                    slopes[p] = _sweep_soft(distances[p], fars, is_semihard, slopes, sums)
                else:
                    slopes[p] = _sweep_hinge(distances[p], fars, margin, is_semihard, slopes, sums)

        for j in range(n_rows):
            row[j] = slopes[j] if is_cosine else slopes[j] / distances[j]
        for j in flagged[:n_flagged]:
            if slack[j] <= 0:
                row[j] = 0
                pairs.pull(geometry, a, j, distances[j], slopes[j], gradient)


@reordering_kernel
def laplacian_rows(pulls: Floats, top: int, out: Floats) -> None:
    """Rows of diag(S 1) - S from `top` on, for S = pulls + pulls.T. Its product with the points is the gradient."""
    n = len(pulls)
    for left in range(0, n, TILE):
        for i in range(len(out)):
            for j in range(np.uint64(left), np.uint64(min(left + TILE, n))):
                out[i, j] = pulls[j, np.uint64(top + i)]
    for i in range(len(out)):
        row, own, total = out[i], pulls[top + i], 0.0
        for j in range(n):
            row[j] = -(row[j] + own[j])
        row[top + i] = 0
        for j in range(n):
            total += row[j]
        row[top + i] = -total
