"""The triplet loss on the CPU: a matrix product of the centred rows, compiled sweeps, and no list of triplets.

The product loses precision on rows that are close together. So it only narrows the search for the hardest triplets, and
close pairs are always recomputed from their differences. The result agrees with the reference up to rounding.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.embeddings_numba import upper_dots
from fastexp.kernels.jit import exp, kernel, lesser, log1p, reordering_kernel
from fastexp.kernels.threads import PRODUCTS_PER_ELEMENT, in_parts
from fastexp.losses.triplet import TripletOptions, Triplets
from fastexp.support.errors import ArgumentError

# Kernels for single pairs of rows. A margin of NaN means the soft-margin loss.
# `sums` accumulates the loss, the numbers of mined and of active triplets, and the sums of d(a, p) and d(a, n).

Floats = NDArray[Any]
Geometry = tuple[Floats, Floats, bool]
"""The (B, D) rows, their (2, B) norms, and whether the distance is the cosine distance.

norms[0] is each centred row's squared length. norms[1], the shortfall, is 1 for an all-zero row under the cosine
distance and otherwise 0. It is added to squared distances, as half of one equals 1 - cos only between unit rows.
"""


@reordering_kernel
def centre(geometry: Geometry, mean: Floats, centred: Floats) -> bool:
    """Fill `centred` and the norms, and say whether those are finite. `mean` starts at zero."""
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


# All triplets, or the semi-hard ones, compiled for the CPU: each positive sweeps over its anchor's negatives.

NEAR = 1 / 16
"""Below this fraction of the two squared norms, a squared distance from the product has lost over four bits."""
TILE = 16


@reordering_kernel
def _sweep_hinge(near: float, fars: Floats, margin: float, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    """Score one positive against all negatives, which are the finite `fars`, and return its slope."""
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
    add(sums, loss, n_mined, n_active, near, total_far)
    return float(n_active)


@reordering_kernel
def _sweep_soft_in_float32(near: Any, fars: Floats, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    """Do as `_sweep_soft` does, vectorised."""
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
    add(sums, loss, n_mined, n_mined, near, total_far)  # type: ignore[arg-type]
    return float(total_slope)


@kernel
def _sweep_soft(near: float, fars: Floats, is_semihard: bool, slopes: Floats, sums: Floats) -> float:
    loss = total_slope = total_far = 0.0
    n_mined = 0
    for j in range(len(fars)):
        if fars[j] < math.inf and (fars[j] > near or not is_semihard):
            value, slope = softplus(near - fars[j])
            loss, total_slope, total_far, n_mined = loss + value, total_slope + slope, total_far + fars[j], n_mined + 1
            slopes[j] -= slope
    add(sums, loss, n_mined, n_mined, near, total_far)
    return total_slope


@kernel
def score_all(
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
                distances[j] = distance(geometry, a, j)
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
                pull(geometry, a, j, distances[j], slopes[j], gradient)


@reordering_kernel
def laplacian_rows(pulls: Floats, top: int, out: Floats) -> None:
    """Write diag(S 1) - S from row `top` on, for S = pulls + pulls.T. Times the points, it is the gradient."""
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


# Each anchor's hardest triplet, compiled for the CPU.


@kernel
def find_hardest(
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
                    _offer(-square(geometry, a, j), a, j, fars, chosen[1])
                elif _at_most(products[a - top, j], norms, a, j, error) > min(nears[a], nears[j]):
                    _offer(square(geometry, a, j), a, j, nears, chosen[0])


@kernel
def merge_hardest(bests: Floats, chosen: NDArray[np.int64], into_bests: Floats, into_chosen: NDArray[np.int64]) -> None:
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
def score_hardest(geometry: Geometry, chosen: NDArray[np.int64], margin: float, gradient: Floats, sums: Floats) -> None:
    for a in range(chosen.shape[1]):
        positive, negative = chosen[0, a], chosen[1, a]
        if positive < 0 or negative < 0:
            continue
        near, far = distance(geometry, a, positive), distance(geometry, a, negative)
        if math.isnan(margin):
            (loss, slope), is_active = softplus(near - far), True
        else:
            is_active = near - far + margin > 0
            loss, slope = max(near - far + margin, 0), 1.0 if is_active else 0.0
        pull(geometry, a, positive, near, slope, gradient)
        pull(geometry, a, negative, far, -slope, gradient)
        add(sums, loss, 1, is_active, near, far)


STRIP_ROWS = 64
BLAS_FROM_ROWS = 384
ROW_PADDING = 16
"""Rows whose length is a power of two would compete for the same lines of the cache."""


def triplet(points: Tensor, labels: Tensor, rule: TripletOptions, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the tally and the gradient."""
    gradient, sums = _Batch(points, labels, rule, dtype).summed()
    divisor = 1 if rule.divisor is None else max(sums.item(1 + rule.divisor), 1)
    gradient *= 1 / divisor
    loss = torch.scalar_tensor(sums.item(0) / divisor, dtype=dtype)
    return loss, torch.from_numpy(sums[1:]), torch.from_numpy(gradient)


def mine_hardest(points: Tensor, labels: Tensor, rule: TripletOptions, dtype: torch.dtype) -> Triplets:
    if not (batch := _Batch(points, labels, rule, dtype)).is_finite:
        raise ArgumentError(f"embeddings are so large that their distances overflow {dtype}.")
    chosen = torch.from_numpy(batch.hardest())
    anchors = (chosen >= 0).all(0).nonzero()[:, 0]
    return Triplets(anchors, *chosen[:, anchors])


class _Batch:
    """One batch's working arrays. They are NumPy arrays, since small operations cost far less there than in torch."""

    def __init__(self, points: Tensor, labels: Tensor, rule: TripletOptions, dtype: torch.dtype) -> None:
        rows, self._labels = np.ascontiguousarray(points.detach().numpy()), np.ascontiguousarray(labels.numpy())
        self._dtype, self._rule = np.float64 if dtype == torch.float64 else np.float32, rule
        self._margin = math.nan if rule.margin is None else float(rule.margin)
        self._centred, norms = np.empty(rows.shape, self._dtype), np.empty((2, len(rows)), self._dtype)
        self._geometry = rows, norms, rule.distance == "cosine"
        self.is_finite = centre(self._geometry, np.zeros(rows.shape[1], rows.dtype), self._centred)

    def summed(self) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Return the gradient of the summed loss; and that loss, followed by the tally."""
        gradient, sums = np.zeros_like(self._centred), np.zeros(5)
        if not self.is_finite:
            gradient[:] = sums[0] = math.nan
        elif self._rule.mining == "hard":
            score_hardest(self._geometry, self.hardest(), self._margin, gradient, sums)
        else:
            self._add_all(gradient, sums)
        return gradient, sums

    def hardest(self) -> NDArray[np.int64]:
        """Return (2, B): the row of each anchor's hardest positive and negative, or -1 if it has none."""
        n_rows, found = len(self._labels), []
        tags = self._labels.astype(np.int32) if self._labels.dtype == np.int64 else self._labels
        n_strips = 1 if n_rows < BLAS_FROM_ROWS else -(-n_rows // STRIP_ROWS)

        def search(start: int, stop: int) -> None:
            # Strips of the upper triangle grow shorter, so each comes with its counterpart from the other end.
            chosen, bests = np.full((2, n_rows), -1), np.empty((3, n_rows), self._dtype)
            bests[:2], bests[2] = -1, np.finfo(self._dtype).max
            flags = np.empty(n_rows // 8 + 1, np.uint64)
            buffer = np.empty((STRIP_ROWS if n_strips > 1 else n_rows, n_rows + ROW_PADDING), self._dtype)
            for strip in sorted({*range(start, stop), *range(n_strips - stop, n_strips - start)}):
                top = strip * STRIP_ROWS
                products = self._upper_products(top, buffer[: n_rows - top])
                find_hardest(
                    self._geometry, top, products, self._labels, tags, flags, flags.view(np.uint8), bests, chosen
                )
            found.append((bests, chosen))

        in_parts(search, (n_strips + 1) // 2, STRIP_ROWS * self._centred.size // PRODUCTS_PER_ELEMENT)
        for bests, chosen in found[1:]:
            merge_hardest(bests, chosen, *found[0])
        return found[0][1]

    def _upper_products(self, top: int, out: NDArray[Any]) -> NDArray[Any]:
        """Return the products of len(out) rows from `top` with all later rows."""
        if len(self._centred) < BLAS_FROM_ROWS:
            upper_dots(self._centred, out)
        else:
            _multiply(self._centred[top : top + len(out)], self._centred[top:].T, out[:, top:-ROW_PADDING])
        return out

    def _add_all(self, gradient: NDArray[Any], sums: NDArray[np.float64]) -> None:
        n_rows, is_semihard = len(self._labels), self._rule.mining == "semihard"
        pulls, found = np.empty((n_rows, n_rows + ROW_PADDING), self._dtype), {}

        def score(start: int, stop: int) -> None:
            found[start] = own = (gradient, sums) if start == 0 else (np.zeros_like(gradient), np.zeros_like(sums))
            scratch, flags = np.empty((4, n_rows), self._dtype), np.zeros(n_rows // 8 + 1, np.uint64)
            space = scratch, flags, flags.view(np.uint8), np.empty(n_rows, np.int64)
            for top in range(start, stop, 2 * STRIP_ROWS):
                rows = slice(top, min(top + 2 * STRIP_ROWS, stop))
                _multiply(self._centred[rows], self._centred.T, pulls[rows, :n_rows])
                score_all(self._geometry, top, pulls[rows], self._labels, self._margin, is_semihard, space, *own)

        def pull(start: int, stop: int) -> None:
            strip = np.empty((2 * STRIP_ROWS, pulls.shape[1]), self._dtype)
            for top in range(start, stop, len(strip)):
                laplacian = strip[: stop - top]
                laplacian_rows(pulls, top, laplacian)
                _multiply(laplacian[:, :n_rows], self._centred, gradient[top : top + len(laplacian)], adds=True)

        work = n_rows + self._centred.size // PRODUCTS_PER_ELEMENT
        in_parts(score, n_rows, work)
        for _, (other_gradient, other_sums) in sorted(found.items())[1:]:
            gradient += other_gradient
            sums += other_sums
        in_parts(pull, n_rows, work)


def _multiply(left: NDArray[Any], right: NDArray[Any], out: NDArray[Any], *, adds: bool = False) -> None:
    # With torch's BLAS, since NumPy's has threads of its own. Autocast skips calls in place.
    torch.from_numpy(out).addmm_(torch.from_numpy(left), torch.from_numpy(right), beta=int(adds))
