"""Ranking a gallery for a block of queries, by Euclidean distance in float64. Blocks may run on several threads."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

NEVER = np.float64(np.inf)
GROUP, SPARE = 32, 8
SHORTLIST_UP_TO = 1 / 8
"""The fraction of the gallery that a shortlist's groups may cover."""

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Distances:
    """Squared distances from one matrix product, since |q|² + |g|² - 2 q·g = (-2q, |q|², 1) · (g, 1, |g|²)."""

    def __init__(self, points: NDArray[np.float64], gallery: Integers, dtype: Any = np.float64) -> None:
        lengths, ones = np.square(points).sum(1, keepdims=True), np.ones((len(points), 1))
        with np.errstate(over="ignore"):
            self._left = np.hstack([-2 * points, lengths, ones], dtype=dtype)
            self._right = np.hstack([points, ones, lengths], dtype=dtype)[gallery]

    def of(self, rows: Integers, out: NDArray[Any]) -> NDArray[Any]:
        """By torch's BLAS, which keeps to one thread within `in_parts`. Autocast skips calls with `out`."""
        torch.mm(torch.from_numpy(self._left[rows]), torch.from_numpy(self._right).T, out=torch.from_numpy(out))
        return out


class Ranking:
    """At equal distances, other classes rank first. `places` is each row's place in the gallery, or -1."""

    def __init__(self, points: NDArray[np.float64], classes: Integers, gallery: Integers, places: Integers) -> None:
        self._points, self._classes, self._gallery, self._places = points, classes, gallery, places
        self._exact, self._rough = Distances(points, gallery), Distances(points, gallery, np.float32)
        self._lengths, self._gallery_classes = np.square(points).sum(1), classes[gallery]
        self._longest = self._lengths[gallery].max()

    def hits(self, rows: Integers, depth: int, buffer: NDArray[np.float64]) -> Flags:
        """(rows, depth): whether each of the nearest has the query's class. `buffer` has room for all distances."""
        hits, is_sure = np.empty((len(rows), depth), bool), np.zeros(len(rows), bool)
        if (depth + SPARE) * GROUP <= SHORTLIST_UP_TO * len(self._gallery):
            hits, is_sure = self._by_shortlist(rows, depth, buffer.view(np.float32))
        if len(rest := rows[~is_sure]):
            squares = self._without_self(rest, self._exact.of(rest, self._table(buffer, len(rest))))
            is_hit = self._classes[rest, None] == self._gallery_classes
            hits[~is_sure] = _ranked(np.abs(squares, out=squares), is_hit, depth)
        return hits

    def _by_shortlist(self, rows: Integers, depth: int, buffer: NDArray[np.float32]) -> tuple[Flags, Flags]:
        """Measure exactly only the nearest in float32. Also returns for which rows its error cannot have mattered.

        The k nearest lie in the k groups with the least minima, which one vectorised pass finds.
        """
        rough = self._without_self(rows, self._rough.of(rows, self._table(buffer, len(rows))))
        size, (n_groups, n_left) = depth + SPARE, divmod(len(self._gallery), GROUP)
        minima = rough[:, : n_groups * GROUP].reshape(len(rows), GROUP, n_groups).min(1)
        groups = minima.argpartition(size - 1, axis=1)[:, :size, None]
        columns = (groups + n_groups * np.arange(GROUP)).reshape(len(rows), -1)
        columns = np.hstack([columns, np.broadcast_to(n_groups * GROUP + np.arange(n_left), (len(rows), n_left))])
        columns = np.take_along_axis(columns, np.take_along_axis(rough, columns, 1).argpartition(size - 1)[:, :size], 1)

        estimates, gaps = np.take_along_axis(rough, columns, 1), self._points[self._gallery[columns]]
        gaps -= self._points[rows, None]
        squares, single = np.einsum("qkd,qkd->qk", gaps, gaps), np.finfo(np.float32)
        error = (gaps.shape[2] + 8) * (single.eps * (self._lengths[rows] + self._longest) + single.tiny)
        is_sure = np.sort(squares)[:, depth - 1] < estimates.max(1) - error
        is_sure &= np.abs(estimates - squares).max(1) <= error  # Not so after an overflow, or with bfloat16 products.
        return _ranked(squares, self._classes[rows, None] == self._gallery_classes[columns], depth), is_sure

    def _table(self, buffer: NDArray[Any], n_rows: int) -> NDArray[Any]:
        return buffer[: n_rows * len(self._gallery)].reshape(n_rows, -1)

    def _without_self(self, rows: Integers, squares: NDArray[Any]) -> NDArray[Any]:
        in_gallery = np.flatnonzero(self._places[rows] >= 0)
        squares[in_gallery, self._places[rows[in_gallery]]] = NEVER
        return squares


def _ranked(squares: NDArray[np.float64], is_hit: Flags, depth: int) -> Flags:
    """Distances sort by their bits, with the hit appended, so no argsort is needed."""
    keys = squares.view(np.uint64)
    keys <<= np.uint64(1)
    keys |= is_hit
    keys.partition(depth - 1, axis=1)
    nearest = np.sort(keys[:, :depth], axis=1)
    hits: Flags = (nearest & np.uint64(1)).astype(bool) & (nearest < NEVER.view(np.uint64) << np.uint64(1))
    return hits
