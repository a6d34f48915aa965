"""The look-up and the pairwise dot products, and their gradients, compiled for the CPU."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.embeddings_numba import sum_by_row, upper_dots
from fastexp.kernels.jit import kernel, prefetch_row, reordering_kernel
from fastexp.kernels.tensors import as_array, empty
from fastexp.kernels.threads import in_parts

Floats = NDArray[Any]
Integers = NDArray[np.int64]
TILE_ROWS = 256  # The backward pass takes this many samples at a time, so that their matrices stay in the CPU cache.


def look_up(embedded: Tensor, weight: Tensor, ids: Tensor, starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    rows = _joined(ids, starts, sizes)
    vectors = empty((len(rows), 1 + rows.shape[1], weight.shape[1]), weight)
    first, table, out = as_array(embedded), as_array(weight), vectors.numpy()
    in_parts(lambda a, b: _gather(first[a:b], table, rows[a:b], out[a:b]), len(rows), math.prod(out.shape[1:]))
    return vectors, torch.from_numpy(rows)


def table_gradient(gradients: Tensor, rows: Tensor, shape: torch.Size) -> Tensor:
    """Return the table's coalesced gradient, given that of the vectors."""
    n_rows, n_vectors, _ = gradients.shape
    places = np.arange(n_rows * n_vectors).reshape(n_rows, n_vectors)[:, 1:].ravel()
    return sum_by_row(rows.numpy().ravel(), gradients.detach().flatten(0, 1), shape, places)


def interact(vectors: Tensor) -> Tensor:
    """Return the first vector of each row, followed by the dot products of all pairs."""
    n_rows, n_vectors, dim = vectors.shape
    features = vectors.new_empty(n_rows, dim + n_vectors * (n_vectors - 1) // 2)
    given, out = as_array(vectors), features.numpy()

    def multiply(start: int, stop: int) -> None:
        _interact(given[start:stop], np.empty((n_vectors, n_vectors), out.dtype), out[start:stop])

    in_parts(multiply, n_rows, n_vectors * n_vectors * dim // 8)
    return features


def differentiate(upstream: Tensor, vectors: Tensor) -> Tensor:
    """Return the gradient of the vectors."""
    (n_rows, n_vectors, dim), gradients = vectors.shape, empty(vectors.shape, vectors)
    squares = vectors.new_empty(min(n_rows, TILE_ROWS), n_vectors, n_vectors)
    for tile, weights, out in zip(*(x.split(TILE_ROWS) for x in (vectors, upstream, gradients)), strict=True):
        _unpack_symmetric(as_array(weights), dim, squares.numpy())
        torch.bmm(squares[: len(tile)], tile, out=out)
        out[:, 0] += weights[:, :dim]
    return gradients


def _joined(ids: Tensor, starts: Tensor, sizes: Tensor) -> Integers:
    """Convert per-column ids to row indices of the joined table."""
    rows = np.empty(ids.shape, np.int64)
    if (bad := _join_ids(ids.long().contiguous().numpy(), starts.numpy(), sizes.numpy(), rows)) >= 0:
        row, column = divmod(bad, ids.shape[1])
        raise IndexError(f"ids[{row}, {column}] is {ids[row, column]}, but that table has {sizes[column]} rows.")
    return rows


@kernel
def _join_ids(ids: Integers, starts: Integers, sizes: Integers, rows: Integers) -> int:
    """Fill `rows`. Return the flat index of the first id outside its table, or -1."""
    for b in range(len(ids)):
        for k in range(ids.shape[1]):
            if not 0 <= ids[b, k] < sizes[k]:
                return int(b * ids.shape[1] + k)
            rows[b, k] = starts[k] + ids[b, k]
    return -1


@kernel
def _gather(embedded: Floats, weight: Floats, rows: Integers, vectors: Floats) -> None:
    for b in range(len(rows)):
        for d in range(weight.shape[1]):
            vectors[b, 0, d] = embedded[b, d]
        for k in range(rows.shape[1]):
            prefetch_row(weight, rows[min(b + 1, len(rows) - 1), k])
            row = np.uint64(rows[b, k])
            for d in range(weight.shape[1]):
                vectors[b, k + 1, d] = weight[row, d]


@reordering_kernel
def _interact(vectors: Floats, dots: Floats, features: Floats) -> None:
    n, dim = np.uint64(vectors.shape[1]), np.uint64(vectors.shape[2])
    for b in range(len(vectors)):
        upper_dots(vectors[b], dots)
        for d in range(dim):
            features[b, d] = vectors[b, 0, d]
        place = dim
        for i in range(n):
            for j in range(i + np.uint64(1), n):
                features[b, place] = dots[i, j]
                place += np.uint64(1)


@kernel
def _unpack_symmetric(upstream: Floats, dim: int, pair_weights: Floats) -> None:
    n = np.uint64(pair_weights.shape[1])
    for b in range(len(upstream)):
        place = np.uint64(dim)
        for i in range(n):
            pair_weights[b, i, i] = 0
            for j in range(i + np.uint64(1), n):
                pair_weights[b, i, j] = pair_weights[b, j, i] = upstream[b, place]
                place += np.uint64(1)
