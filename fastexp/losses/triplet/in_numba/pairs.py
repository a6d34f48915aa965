"""Kernels for single pairs of rows. A margin of NaN means the soft-margin loss.

`sums` accumulates the loss, the numbers of mined and of active triplets, and the sums of d(a, p) and d(a, n).
"""

import math
from typing import Any

from numpy.typing import NDArray

from fastexp.kernels.jit import kernel, reordering_kernel

Floats = NDArray[Any]
Geometry = tuple[Floats, Floats, bool]
"""The (B, D) rows, their (2, B) norms, and whether the distance is the cosine distance.

norms[0] is each centred row's squared length. norms[1], the shortfall, is 1 for an all-zero row under the cosine
distance and otherwise 0. It is added to squared distances, as half of one equals 1 - cos only between unit rows.
"""


@reordering_kernel
def centre(geometry: Geometry, mean: Floats, centred: Floats) -> bool:
    """Fills `centred` and the norms, and says whether those are finite. `mean` starts at zero."""
    points, norms, is_cosine = geometry
    for row in points:
        for k in range(len(row)):
            mean[k] += row[k]
    for k in range(len(mean)):
        mean[k] /= len(points)
    total = 0.0
    for i in range(len(points)):
        row, out, length = points[i], centred[i], centred.dtype.type(0)
        for k in range(len(row)):
            out[k] = row[k] - mean[k]
        for k in range(len(row)):
            length += out[k] * out[k]
        norms[0, i], norms[1, i] = length, 1 if is_cosine and _is_zero(row) else 0
        total += length
    return math.isfinite(total)


@kernel
def _is_zero(row: Floats) -> bool:
    k = 0
    while k < len(row) and row[k] == 0:
        k += 1
    return k == len(row)


@reordering_kernel
def square(geometry: Geometry, i: int, j: int) -> float:
    points, norms, _ = geometry
    a, b, total = points[i], points[j], points.dtype.type(0)
    for k in range(len(a)):
        total += (a[k] - b[k]) * (a[k] - b[k])
    return float(total + norms[1, i] + norms[1, j])


@kernel
def distance(geometry: Geometry, i: int, j: int) -> float:
    squared = square(geometry, i, j)
    return squared / 2 if geometry[2] else math.sqrt(squared)


@kernel
def pull(geometry: Geometry, i: int, j: int, apart: float, slope: float, gradient: Floats) -> None:
    """Add the gradient of slope * d(i, j), which is taken as 0 where the rows coincide."""
    points, _, is_cosine = geometry
    if slope != 0 and apart > 0:
        a, b, of_a, of_b = points[i], points[j], gradient[i], gradient[j]
        factor = gradient.dtype.type(slope if is_cosine else slope / apart)
        for k in range(len(a)):
            of_a[k] += factor * (a[k] - b[k])
        for k in range(len(a)):
            of_b[k] -= factor * (a[k] - b[k])


@kernel
def softplus(gap: float) -> tuple[float, float]:
    """Return softplus(gap) and its derivative."""
    small = math.exp(-abs(gap))
    return max(gap, 0) + math.log1p(small), (1 if gap > 0 else small) / (1 + small)


@kernel
def add(sums: Floats, loss: float, n_mined: int, n_active: int, near: float, total_far: float) -> None:
    sums[0] += loss
    sums[1] += n_mined
    sums[2] += n_active
    sums[3] += n_mined * near
    sums[4] += total_far
