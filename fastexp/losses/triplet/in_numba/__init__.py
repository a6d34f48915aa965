"""The triplet loss on the CPU: a matrix product of the centred rows, compiled sweeps, and no list of triplets.

The product loses precision on rows that are close together. So it only narrows the search for the hardest triplets, and
close pairs are always recomputed from their differences. The result agrees with the reference up to rounding.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.kernels.in_numba import upper_dots
from fastexp.losses.triplet.in_numba import all_triplets, hardest, pairs
from fastexp.losses.triplet.rule import Result, Rule, Triplets
from fastexp.support.errors import ArgumentError

STRIP_ROWS = 96
BLAS_FROM_ROWS = 384
ROW_PADDING = 16
"""Rows whose length is a power of two would compete for the same lines of the cache."""


def triplet(embeddings: Tensor, labels: Tensor, rule: Rule) -> Result:
    sums = np.zeros(5)
    loss = _Triplets.apply(_points(embeddings, rule), labels, rule, embeddings.dtype, sums)
    return Result(loss, torch.from_numpy(sums[1:]))


def mine_hardest(embeddings: Tensor, labels: Tensor, rule: Rule) -> Triplets:
    if not (batch := _Batch(_points(embeddings, rule), labels, rule, embeddings.dtype)).is_finite:
        raise ArgumentError(f"embeddings are so large that their distances overflow {embeddings.dtype}.")
    chosen = torch.from_numpy(batch.hardest())
    anchors = (chosen >= 0).all(0).nonzero()[:, 0]
    return Triplets(anchors, *chosen[:, anchors])


def _points(embeddings: Tensor, rule: Rule) -> Tensor:
    """Normalise in float64 for the cosine distance. In float32, nearly parallel rows would round to equal ones."""
    return F.normalize(embeddings.double()) if rule.distance == "cosine" else embeddings


class _Batch:
    """One batch's working arrays. They are NumPy arrays, since small operations cost far less there than in torch."""

    def __init__(self, points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype) -> None:
        rows, self._labels = np.ascontiguousarray(points.detach().numpy()), np.ascontiguousarray(labels.numpy())
        self._dtype, self._rule = np.float64 if dtype == torch.float64 else np.float32, rule
        self._margin = math.nan if rule.margin is None else float(rule.margin)
        self._centred, norms = np.empty(rows.shape, self._dtype), np.empty((2, len(rows)), self._dtype)
        self._geometry = rows, norms, rule.distance == "cosine"
        self.is_finite = pairs.centre(self._geometry, np.zeros(rows.shape[1], rows.dtype), self._centred)

    def hardest(self) -> NDArray[np.int64]:
        """(2, B): the row of each anchor's hardest positive and negative, or -1 if it has none."""
        n_rows = len(self._labels)
        chosen, scratch = np.empty((2, n_rows), np.int64), np.empty((3, n_rows), self._dtype)
        flags = np.empty(n_rows // 8 + 1, np.uint64)
        tags = self._labels.astype(np.int32) if self._labels.dtype == np.int64 else self._labels
        products = self._upper_products()
        hardest.find(self._geometry, products, self._labels, tags, scratch, flags, flags.view(np.uint8), chosen)
        return chosen

    def _upper_products(self) -> NDArray[Any]:
        products = np.empty((len(self._labels), len(self._labels) + ROW_PADDING), self._dtype)
        if len(products) < BLAS_FROM_ROWS:
            upper_dots(self._centred, products)
            return products
        centred = torch.from_numpy(self._centred)
        for top in range(0, len(products), STRIP_ROWS):
            out = torch.from_numpy(products[top : top + STRIP_ROWS, top:-ROW_PADDING])
            torch.mm(centred[top : top + STRIP_ROWS], centred[top:].T, out=out)  # Autocast skips calls with `out`.
        return products

    def gradient(self, sums: NDArray[np.float64]) -> NDArray[Any]:
        """Return the gradient of the summed loss, and write that loss and the tally into `sums`."""
        gradient = np.zeros_like(self._centred)
        if not self.is_finite:
            gradient[:] = sums[0] = math.nan
        elif self._rule.mining == "hard":
            hardest.score(self._geometry, self.hardest(), self._margin, gradient, sums)
        else:
            centred, pulls = torch.from_numpy(self._centred), np.empty((len(gradient),) * 2, self._dtype)
            torch.mm(centred, centred.T, out=torch.from_numpy(pulls))
            scratch, is_semihard = np.empty((4, len(pulls)), self._dtype), self._rule.mining == "semihard"
            all_triplets.score(self._geometry, pulls, self._labels, self._margin, is_semihard, scratch, gradient, sums)
            all_triplets.to_laplacian(pulls)
            torch.from_numpy(gradient).addmm_(torch.from_numpy(pulls), centred)
        return gradient


class _Triplets(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype, sums: NDArray[np.float64]
    ) -> Tensor:
        ctx.gradient = _Batch(points, labels, rule, dtype).gradient(sums)
        ctx.divisor = 1 if rule.divisor is None else max(sums.item(1 + rule.divisor), 1)
        return torch.scalar_tensor(sums.item(0) / ctx.divisor, dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return torch.from_numpy(ctx.gradient * (upstream.item() / ctx.divisor)), None, None, None, None
