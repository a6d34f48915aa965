"""How well embeddings retrieve and verify their classes, by Euclidean distance, a block of queries at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fastexp.kernels.products import prefers_onednn, product
from fastexp.kernels.threads import in_parts
from fastexp.metrics.binary import checked_trials
from fastexp.support.errors import ArgumentError, check_range
from fastexp.support.labels import label_array

# Ranking a gallery for a block of queries, by Euclidean distance in float64. Blocks may run on several threads.

NEVER = np.float64(np.inf)
SPARE, SHORTLIST_ROWS, TILE_COLUMNS = 8, 192, 1024
SHORTLIST_UP_TO = 1 / 256
"""The fraction of the gallery that a shortlist may hold."""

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
        # By torch's BLAS, which keeps to one thread within `in_parts`. Autocast skips calls with `out`.
        torch.mm(torch.from_numpy(self._left[rows]), torch.from_numpy(self._right).T, out=torch.from_numpy(out))
        return out

    def tiles(self, rows: Integers) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the first column of each stretch of the gallery, and the distances to it."""
        left, buffer = torch.from_numpy(self._left[rows]), np.empty(len(rows) * TILE_COLUMNS, self._left.dtype)
        for k, right in enumerate(torch.from_numpy(self._right).T.split(TILE_COLUMNS, 1)):
            if len(rows) == SHORTLIST_ROWS and right.shape[1] == TILE_COLUMNS and prefers_onednn(left):
                tile = product(left, right).numpy()
            else:
                tile = buffer[: len(rows) * right.shape[1]].reshape(len(rows), -1)
                torch.mm(left, right, out=torch.from_numpy(tile))
            yield k * TILE_COLUMNS, tile


class GalleryRanking:
    """At equal distances, other classes rank first. `places` is each row's place in the gallery, or -1."""

    def __init__(self, points: NDArray[np.float64], classes: Integers, gallery: Integers, places: Integers) -> None:
        self._points, self._classes, self._gallery, self._places = points, classes, gallery, places
        self._exact, self._rough = Distances(points, gallery), Distances(points, gallery, np.float32)
        self._lengths, self._gallery_classes = np.square(points).sum(1), classes[gallery]
        self._longest = self._lengths[gallery].max()

    def hits(self, rows: Integers, depth: int, buffer: NDArray[np.float64]) -> Flags:
        """Return (rows, depth): whether each of the nearest has the query's class."""
        hits, is_sure = np.empty((len(rows), depth), bool), np.zeros(len(rows), bool)
        if self.has_shortlist(depth):
            hits, is_sure = self._by_shortlist(rows, depth)
        unsure, n_rows = np.flatnonzero(~is_sure), len(buffer) // len(self._gallery)
        for start in range(0, len(unsure), n_rows):
            rest = rows[unsure[start : start + n_rows]]
            squares = self._without_self(rest, self._exact.of(rest, self._table(buffer, len(rest))))
            is_hit = self._classes[rest, None] == self._gallery_classes
            hits[unsure[start : start + n_rows]] = _ranked(np.abs(squares, out=squares), is_hit, depth)
        return hits

    def has_shortlist(self, depth: int) -> bool:
        return depth + SPARE <= SHORTLIST_UP_TO * len(self._gallery)

    def _by_shortlist(self, rows: Integers, depth: int) -> tuple[Flags, Flags]:
        """Measure exactly only the nearest in float32. Also returns for which rows its error cannot have mattered."""
        from fastexp.metrics.retrieval_numba import keep_nearest

        estimates = np.full((len(rows), depth + SPARE), NEVER, np.float32)
        columns = np.zeros(estimates.shape, np.int64)
        for first, tile in self._rough.tiles(rows):
            keep_nearest(tile, first, self._places[rows], estimates, columns)

        gaps = self._points[self._gallery[columns]]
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
    # Distances sort by their bits, with the hit appended, so no argsort is needed.
    keys = squares.view(np.uint64)
    keys <<= np.uint64(1)
    keys |= is_hit
    keys.partition(depth - 1, axis=1)
    nearest = np.sort(keys[:, :depth], axis=1)
    hits: Flags = (nearest & np.uint64(1)).astype(bool) & (nearest < NEVER.view(np.uint64) << np.uint64(1))
    return hits


BLOCK_ELEMENTS = 1 << 22
EXACT_UP_TO_PAIRS = 4_000_000
N_BINS = 1 << 20


def retrieval_scores(
    embeddings: ArrayLike,
    labels: Any,
    *,
    is_query: ArrayLike | None = None,
    is_gallery: ArrayLike | None = None,
    ks: Sequence[int] | int = (1,),
) -> dict[str, float]:
    """Score how well each query retrieves the gallery rows of its own label, by Euclidean distance.

    A query never retrieves itself. At equal distances other labels rank first, so collapsed embeddings score badly.

    Args:
        embeddings: (N, D) floats, as an array or a tensor.
        labels: (N,) integers, floats or strings.
        is_query, is_gallery: (N,) booleans that select the queries and the gallery. None selects all rows.
        ks: The ranks k at which to report `cmc@k`, the fraction of queries with a match among their k nearest rows.

    Returns:
        `map@r`, `r_precision` and each `cmc@k`, from 0 to 1, where R is the number of a query's matches in the gallery.
        `lone_queries` counts those skipped for R = 0. Scores are NaN if no query is left or a value is not finite.
    """
    points, classes = _checked(embeddings, labels)
    ks = [ks] if isinstance(ks, int) else ks
    for k in ks:
        check_range("ks", k, at_least=1)
    queries, gallery = (
        _rows(name, mask, len(points)) for name, mask in [("is_query", is_query), ("is_gallery", is_gallery)]
    )
    places = np.full(len(points), -1)
    places[gallery] = np.arange(len(gallery))
    n_relevant = np.bincount(classes[gallery], minlength=classes.max() + 1)[classes] - (places >= 0)
    n_lone, queries = int((n_relevant[queries] == 0).sum()), queries[n_relevant[queries] > 0]
    queries = queries[np.argsort(n_relevant[queries], kind="stable")]  # A block's queries then have similar R.

    names = ["map@r", "r_precision", *(f"cmc@{k}" for k in ks)]
    if not len(queries) or not np.isfinite(points).all():
        return {**dict.fromkeys(names, math.nan), "lone_queries": n_lone}
    ranking, scores = GalleryRanking(points, classes, gallery, places), np.empty((len(names), len(queries)))
    n_exact = size = min(max(BLOCK_ELEMENTS // len(gallery), 1), len(queries))
    deepest = max(n_relevant[queries[-1]], *ks, 1)
    if ranking.has_shortlist(deepest) and SHORTLIST_ROWS * (deepest + SPARE) * points.shape[1] <= BLOCK_ELEMENTS:
        size = SHORTLIST_ROWS

    def score(start: int, stop: int) -> None:
        buffer = np.empty(n_exact * len(gallery))
        for block in (slice(k * size, (k + 1) * size) for k in range(start, stop)):
            n_wanted = n_relevant[queries[block]]
            depth = min(max(n_wanted.max(), *ks, 1), len(gallery))
            hits = ranking.hits(queries[block], depth, buffer)
            for row, k in enumerate(ks, 2):
                scores[row, block] = hits[:, :k].any(1)
            hits &= np.arange(depth) < n_wanted[:, None]
            counts = hits.cumsum(1, dtype=np.int32)
            scores[0, block] = np.einsum("qk,k->q", counts * hits, 1 / np.arange(1, depth + 1)) / n_wanted
            scores[1, block] = counts[:, -1] / n_wanted

    in_parts(score, -(-len(queries) // size), size * len(gallery), per_thread=8)
    return {**dict(zip(names, scores.mean(1).tolist(), strict=True)), "lone_queries": n_lone}


def equal_error_rate(scores: ArrayLike, targets: ArrayLike) -> float:
    """Compute the equal error rate of verification trials.

    Args:
        scores: (N,) similarities, where higher means more alike.
        targets: (N,) values that are 1 for a same-class trial, and otherwise 0.

    Returns:
        The mean of the false acceptance and false rejection rates, at the lowest threshold where they are closest. It
        is NaN if all targets are equal or a score is NaN.
    """
    values, same = checked_trials(scores, targets)
    if np.isnan(values).any():
        return math.nan
    return _crossing(*_counts_up_to_each_score(values, same))


def min_detection_cost(scores: ArrayLike, targets: ArrayLike, p_target: float = 0.01) -> float:
    """Compute the normalised minimum detection cost (minDCF) of verification trials, with both costs 1.

    Args:
        scores, targets: As in `equal_error_rate`.
        p_target: The prior probability p of a same-class trial.

    Returns:
        The least p · FRR + (1 − p) · FAR over all thresholds, divided by min(p, 1 − p), from 0 to 1. It is NaN where
        the equal error rate is.
    """
    check_range("p_target", p_target, above=0, below=1)
    values, same = checked_trials(scores, targets)
    if np.isnan(values).any() or same.all() or not same.any():
        return math.nan
    alike, others = (np.append(0, counts) for counts in _counts_up_to_each_score(values, same))
    costs = p_target * alike / alike[-1] + (1 - p_target) * (others[-1] - others) / others[-1]
    return float(costs.min() / min(p_target, 1 - p_target))


def pairwise_equal_error_rate(embeddings: ArrayLike, labels: Any) -> float:
    """Compute the equal error rate with every pair of rows as a trial, scored by Euclidean distance.

    Above four million pairs, the distances are rounded to a million levels.

    Args:
        embeddings: (N, D) floats, as an array or a tensor.
        labels: (N,) integers, floats or strings.

    Returns:
        A rate from 0 to 1. It is NaN without both same-label and different-label pairs, or if a value is not finite.
    """
    points, classes = _checked(embeddings, labels)
    if len(points) < 2 or not np.isfinite(points).all():
        return math.nan
    rows = np.arange(len(points))
    trials = (
        (squares[later], (classes[block, None] == classes)[later])
        for block, squares in _squared_distances(points)
        for later in [block[:, None] < rows]
    )
    if len(points) * (len(points) - 1) // 2 <= EXACT_UP_TO_PAIRS:
        squares, same = map(np.concatenate, zip(*trials, strict=True))
        return equal_error_rate(-squares, same)

    diameter, counts = 2 * np.linalg.norm(points, axis=1).max() or 1, np.zeros(2 * N_BINS, np.int64)
    for squares, same in trials:
        bins = (np.sqrt(squares, out=squares) * ((N_BINS - 1) / diameter)).astype(np.int64)
        counts += np.bincount(2 * bins + same, minlength=len(counts))
    others, alike = counts.reshape(-1, 2)[::-1].cumsum(0).T
    return _crossing(alike, others)


def _counts_up_to_each_score(values: NDArray[Any], same: NDArray[np.bool_]) -> list[NDArray[np.int64]]:
    """Return the counts of the same-class trials, and of the others."""
    thresholds = np.unique(values)
    return [np.searchsorted(np.sort(values[mask]), thresholds, "right") for mask in (same, ~same)]


def _crossing(alike: NDArray[np.int64], others: NDArray[np.int64]) -> float:
    """Return the equal error rate, from the counts of same-class and other trials that score at most each threshold."""
    if not alike[-1] or not others[-1]:
        return math.nan
    rejected, accepted = alike / alike[-1], (others[-1] - others) / others[-1]
    closest = np.abs(accepted - rejected).argmin()
    return float(rejected[closest] + accepted[closest]) / 2


def _squared_distances(points: NDArray[np.float64]) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
    """Yield blocks of rows with their squared distances to all rows, in a buffer that each block reuses."""
    rows, step = np.arange(len(points)), max(BLOCK_ELEMENTS // len(points), 1)
    distances, buffer = Distances(points, rows), np.empty((min(step, len(rows)), len(rows)))
    for block in np.split(rows, range(step, len(rows), step)):
        squares = distances.of(block, buffer[: len(block)])
        yield block, np.abs(squares, out=squares)


def _checked(embeddings: Any, labels: Any) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the points centred on the first, since a matmul loses precision far from the origin; and class indices."""
    values = embeddings.cpu().double().numpy(force=True) if hasattr(embeddings, "detach") else embeddings
    points, classes = np.asarray(values, np.float64), np.unique(label_array(labels), return_inverse=True)[1]
    if points.ndim != 2 or len(points) != len(classes) or not points.size:
        raise ArgumentError(f"embeddings must have shape ({len(classes)}, D), as the labels do, not {points.shape}.")
    with np.errstate(invalid="ignore"):
        return points - points[0], classes


def _rows(name: str, mask: ArrayLike | None, n_rows: int) -> NDArray[np.int64]:
    flags = np.ones(n_rows, bool) if mask is None else np.asarray(mask)
    if flags.shape != (n_rows,) or not np.isin(flags, (0, 1)).all():
        raise ArgumentError(f"{name} must be {n_rows} booleans, one for each row.")
    return np.flatnonzero(flags)
