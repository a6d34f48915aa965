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

from fastexp.kernels.in_numba import upper_dots
from fastexp.kernels.threads import PRODUCTS_PER_ELEMENT, in_parts
from fastexp.losses.triplet.in_numba import all_triplets, hardest, pairs
from fastexp.losses.triplet.rule import Rule, Triplets
from fastexp.support.errors import ArgumentError

STRIP_ROWS = 64
BLAS_FROM_ROWS = 384
ROW_PADDING = 16
"""Rows whose length is a power of two would compete for the same lines of the cache."""


def triplet(points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the tally and the gradient."""
    gradient, sums = _Batch(points, labels, rule, dtype).summed()
    divisor = 1 if rule.divisor is None else max(sums.item(1 + rule.divisor), 1)
    gradient *= 1 / divisor
    loss = torch.scalar_tensor(sums.item(0) / divisor, dtype=dtype)
    return loss, torch.from_numpy(sums[1:]), torch.from_numpy(gradient)


def mine_hardest(points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype) -> Triplets:
    if not (batch := _Batch(points, labels, rule, dtype)).is_finite:
        raise ArgumentError(f"embeddings are so large that their distances overflow {dtype}.")
    chosen = torch.from_numpy(batch.hardest())
    anchors = (chosen >= 0).all(0).nonzero()[:, 0]
    return Triplets(anchors, *chosen[:, anchors])


class _Batch:
    """One batch's working arrays. They are NumPy arrays, since small operations cost far less there than in torch."""

    def __init__(self, points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype) -> None:
        rows, self._labels = np.ascontiguousarray(points.detach().numpy()), np.ascontiguousarray(labels.numpy())
        self._dtype, self._rule = np.float64 if dtype == torch.float64 else np.float32, rule
        self._margin = math.nan if rule.margin is None else float(rule.margin)
        self._centred, norms = np.empty(rows.shape, self._dtype), np.empty((2, len(rows)), self._dtype)
        self._geometry = rows, norms, rule.distance == "cosine"
        self.is_finite = pairs.centre(self._geometry, np.zeros(rows.shape[1], rows.dtype), self._centred)

    def summed(self) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Return the gradient of the summed loss; and that loss, followed by the tally."""
        gradient, sums = np.zeros_like(self._centred), np.zeros(5)
        if not self.is_finite:
            gradient[:] = sums[0] = math.nan
        elif self._rule.mining == "hard":
            hardest.score(self._geometry, self.hardest(), self._margin, gradient, sums)
        else:
            self._add_all(gradient, sums)
        return gradient, sums

    def hardest(self) -> NDArray[np.int64]:
        """(2, B): the row of each anchor's hardest positive and negative, or -1 if it has none."""
        n_rows, found = len(self._labels), []
        tags = self._labels.astype(np.int32) if self._labels.dtype == np.int64 else self._labels
        n_strips = 1 if n_rows < BLAS_FROM_ROWS else -(-n_rows // STRIP_ROWS)

        def search(start: int, stop: int) -> None:
            """Strips of the upper triangle grow shorter, so each comes with its counterpart from the other end."""
            chosen, bests = np.full((2, n_rows), -1), np.empty((3, n_rows), self._dtype)
            bests[:2], bests[2] = -1, np.finfo(self._dtype).max
            flags = np.empty(n_rows // 8 + 1, np.uint64)
            buffer = np.empty((STRIP_ROWS if n_strips > 1 else n_rows, n_rows + ROW_PADDING), self._dtype)
            for strip in sorted({*range(start, stop), *range(n_strips - stop, n_strips - start)}):
                top = strip * STRIP_ROWS
                products = self._upper_products(top, buffer[: n_rows - top])
                hardest.find(
                    self._geometry, top, products, self._labels, tags, flags, flags.view(np.uint8), bests, chosen
                )
            found.append((bests, chosen))

        in_parts(search, (n_strips + 1) // 2, STRIP_ROWS * self._centred.size // PRODUCTS_PER_ELEMENT)
        for bests, chosen in found[1:]:
            hardest.merge(bests, chosen, *found[0])
        return found[0][1]

    def _upper_products(self, top: int, out: NDArray[Any]) -> NDArray[Any]:
        """The products of len(out) rows from `top` with all later rows."""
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
                all_triplets.score(
                    self._geometry, top, pulls[rows], self._labels, self._margin, is_semihard, space, *own
                )

        def pull(start: int, stop: int) -> None:
            strip = np.empty((2 * STRIP_ROWS, pulls.shape[1]), self._dtype)
            for top in range(start, stop, len(strip)):
                laplacian = strip[: stop - top]
                all_triplets.laplacian_rows(pulls, top, laplacian)
                _multiply(laplacian[:, :n_rows], self._centred, gradient[top : top + len(laplacian)], adds=True)

        work = n_rows + self._centred.size // PRODUCTS_PER_ELEMENT
        in_parts(score, n_rows, work)
        for _, (other_gradient, other_sums) in sorted(found.items())[1:]:
            gradient += other_gradient
            sums += other_sums
        in_parts(pull, n_rows, work)


def _multiply(left: NDArray[Any], right: NDArray[Any], out: NDArray[Any], *, adds: bool = False) -> None:
    """With torch's BLAS, since NumPy's has threads of its own. Autocast skips calls in place."""
    torch.from_numpy(out).addmm_(torch.from_numpy(left), torch.from_numpy(right), beta=int(adds))
