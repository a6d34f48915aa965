"""The compiled sweeps of the triplet loss. A margin of NaN means the soft form.

`sums` gathers the loss, the mined and the active triplets, and their positive and negative distances.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.support.jit import kernel, reordering_kernel

Floats = NDArray[Any]
NEAR = 1 / 16
"""Below this share of the two squared lengths, a squared distance from the product has lost over four bits."""
TILE = 16


class Geometry(NamedTuple):
    points: Floats
    lengths: Floats
    """The squared lengths of the centred points."""
    shortfalls: Floats
    """Half a squared distance is 1 - cos only between unit rows. A row of zeros has to add 1."""
    is_cosine: bool
    error: float
    """A bound on the product's error, as a share of the two squared lengths."""


@reordering_kernel
def _square(geometry: Geometry, i: int, j: int) -> float:
    a, b = geometry.points[i], geometry.points[j]
    total = a.dtype.type(0)
    for k in range(len(a)):
        total += (a[k] - b[k]) * (a[k] - b[k])
    return float(total + geometry.shortfalls[i] + geometry.shortfalls[j])


@kernel
def _distance(geometry: Geometry, i: int, j: int) -> float:
    square = _square(geometry, i, j)
    return square / 2 if geometry.is_cosine else math.sqrt(square)


@kernel
def _pull(geometry: Geometry, i: int, j: int, distance: float, slope: float, gradient: Floats) -> None:
    """Add the gradient of slope * d(i, j), which is taken as 0 where the rows coincide."""
    if slope != 0 and distance > 0:
        a, b, of_a, of_b = geometry.points[i], geometry.points[j], gradient[i], gradient[j]
        factor = gradient.dtype.type(slope if geometry.is_cosine else slope / distance)
        for k in range(len(a)):
            of_a[k] += factor * (a[k] - b[k])
        for k in range(len(a)):
            of_b[k] -= factor * (a[k] - b[k])


@kernel
def _softplus(gap: float) -> tuple[float, float]:
    """With its slope."""
    small = math.exp(-abs(gap))
    return max(gap, 0) + math.log1p(small), (1 if gap > 0 else small) / (1 + small)


@kernel
def find_hardest(geometry: Geometry, products: Floats, labels: NDArray[Any], chosen: NDArray[np.int64]) -> None:
    """A row is measured only if the product leaves room for it to beat the best so far. Ties go to the first."""
    lengths, shortfalls = geometry.lengths, geometry.shortfalls
    low, high, two = (
        products.dtype.type(1 - geometry.error),
        products.dtype.type(1 + geometry.error),
        products.dtype.type(2),
    )
    for a in range(len(labels)):
        row, label, length = products[a], labels[a], lengths[a]
        positive, negative, near, far = -1, -1, -1.0, math.inf
        for j in range(len(labels)):
            if labels[j] != label:
                if low * (length + lengths[j]) - two * row[j] < far:
                    square = _square(geometry, a, j)
                    if square < far:
                        negative, far = j, square
            elif j != a and high * (length + lengths[j]) - two * row[j] + shortfalls[a] + shortfalls[j] > near:
                square = _square(geometry, a, j)
                if square > near:
                    positive, near = j, square
        chosen[a, 0], chosen[a, 1] = positive, negative


@kernel
def score_hardest(geometry: Geometry, chosen: NDArray[np.int64], margin: float, gradient: Floats, sums: Floats) -> None:
    for a in range(len(chosen)):
        positive, negative = chosen[a, 0], chosen[a, 1]
        if positive < 0 or negative < 0:
            continue
        near, far = _distance(geometry, a, positive), _distance(geometry, a, negative)
        if math.isnan(margin):
            (loss, slope), is_active = _softplus(near - far), True
        else:
            is_active = near - far + margin > 0
            loss, slope = max(near - far + margin, 0), 1.0 if is_active else 0.0
        _pull(geometry, a, positive, near, slope, gradient)
        _pull(geometry, a, negative, far, -slope, gradient)
        _add(sums, loss, 1, is_active, near, far)


@kernel
def _add(sums: Floats, loss: float, n_mined: int, n_active: int, near: float, total_far: float) -> None:
    sums[0] += loss
    sums[1] += n_mined
    sums[2] += n_active
    sums[3] += n_mined * near
    sums[4] += total_far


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
    _add(sums, loss, n_mined, n_active, near, total_far)
    return float(n_active)


@kernel
def _sweep_soft(near: float, fars: Floats, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    loss = total_slope = total_far = 0.0
    n_mined = 0
    for j in range(len(fars)):
        if fars[j] < math.inf and (fars[j] > near or not is_semihard):
            value, slope = _softplus(near - fars[j])
            loss, total_slope, total_far, n_mined = loss + value, total_slope + slope, total_far + fars[j], n_mined + 1
            slopes[j] -= slope
    _add(sums, loss, n_mined, n_mined, near, total_far)
    return total_slope


@kernel
def score_all(
    geometry: Geometry,
    products: Floats,
    labels: NDArray[Any],
    margin: float,
    is_semihard: bool,
    scratch: Floats,
    gradient: Floats,
    sums: Floats,
) -> None:
    """Near pairs add to `gradient`. For the rest, products[a, j] becomes the factor of x_a - x_j in a's gradient."""
    distances, fars, slopes, slack = scratch[0], scratch[1], scratch[2], scratch[3]
    lengths, shortfalls, kind = geometry.lengths, geometry.shortfalls, products.dtype.type
    for a in range(len(labels)):
        row, label, length, shortfall = products[a], labels[a], lengths[a], shortfalls[a]
        for j in range(len(row)):
            square = length + lengths[j] - kind(2) * row[j] + shortfall + shortfalls[j]
            slack[j] = square - kind(NEAR) * (length + lengths[j])
            distances[j] = square / kind(2) if geometry.is_cosine else np.sqrt(square)
        for j in range(len(row)):
            if slack[j] <= 0:
                distances[j] = _distance(geometry, a, j)
        for j in range(len(row)):
            fars[j], slopes[j] = kind(math.inf) if labels[j] == label else distances[j], 0

        for p in range(len(row)):
            if labels[p] == label and p != a:
                if math.isnan(margin):
                    slopes[p] = _sweep_soft(distances[p], fars, is_semihard, slopes, sums)
                else:
                    slopes[p] = _sweep_hinge(distances[p], fars, margin, is_semihard, slopes, sums)

        for j in range(len(row)):
            row[j] = (slopes[j] if geometry.is_cosine else slopes[j] / distances[j]) if slack[j] > 0 else kind(0)
        for j in range(len(row)):
            if slack[j] <= 0:
                _pull(geometry, a, j, distances[j], slopes[j], gradient)


@reordering_kernel
def to_laplacian(pulls: Floats) -> None:
    """In place: diag(S 1) - S, for S = pulls + pulls.T. Its product with the points is the gradient."""
    n = len(pulls)
    for top in range(0, n, TILE):
        for left in range(top, n, TILE):
            for i in range(np.uint64(top), np.uint64(min(top + TILE, n))):
                for j in range(max(np.uint64(left), i + np.uint64(1)), np.uint64(min(left + TILE, n))):
                    pulls[i, j] = pulls[j, i] = -(pulls[i, j] + pulls[j, i])
    for i in range(n):
        row, total = pulls[i], 0.0
        row[i] = 0
        for j in range(n):
            total += row[j]
        row[i] = -total
