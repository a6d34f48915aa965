"""The look-up and the pairwise dot products, and their gradients, compiled for the CPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.kernels.buffers import empty
from fastexp.kernels.in_numba import sum_by_row, upper_dots
from fastexp.kernels.jit import kernel, prefetch_row, reordering_kernel

Floats = NDArray[Any]
Integers = NDArray[np.int64]
TILE_ROWS = 256  # The backward pass takes this many samples at a time, so that their matrices stay in the CPU cache.


def look_up_and_interact(embedded: Tensor, weight: Tensor, ids: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    features: Tensor = _Interaction.apply(embedded, weight, join_ids(ids, starts, sizes))
    return features


class _Interaction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embedded: Tensor, weight: Tensor, rows: Integers) -> Tensor:
        vectors = look_up(embedded, weight, rows)
        n_rows, n_vectors, dim = vectors.shape
        features = vectors.new_empty(n_rows, dim + n_vectors * (n_vectors - 1) // 2)
        _interact(vectors.numpy(), vectors.new_empty(n_vectors, n_vectors).numpy(), features.numpy())
        ctx.save_for_backward(embedded, weight)
        ctx.vectors, ctx.rows, ctx.shape = vectors, rows, weight.shape
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        """Overwrite the saved vectors with their gradients. A second backward pass has to look them up again."""
        vectors, ctx.vectors = ctx.vectors, None
        if vectors is None:
            embedded, weight = ctx.saved_tensors
            vectors = look_up(embedded, weight, ctx.rows)
        n_rows, n_vectors, dim = vectors.shape
        squares, products = (vectors.new_empty(min(n_rows, TILE_ROWS), n_vectors, n) for n in (n_vectors, dim))
        for tile, weights in zip(vectors.split(TILE_ROWS), upstream.split(TILE_ROWS), strict=True):
            _unpack_symmetric(_array(weights), dim, squares.numpy())
            tile.copy_(torch.bmm(squares[: len(tile)], tile, out=products[: len(tile)]))
        return vectors[:, 0] + upstream[:, :dim], table_gradient(vectors, ctx.rows, ctx.shape), None


def join_ids(ids: Tensor, starts: Tensor, sizes: Tensor) -> Integers:
    """Convert per-column ids to row indices of the joined table."""
    rows = np.empty(ids.shape, np.int64)
    if (bad := _join_ids(ids.long().contiguous().numpy(), starts.numpy(), sizes.numpy(), rows)) >= 0:
        row, column = divmod(bad, ids.shape[1])
        raise IndexError(f"ids[{row}, {column}] is {ids[row, column]}, but that table has {sizes[column]} rows.")
    return rows


def look_up(embedded: Tensor, weight: Tensor, rows: Integers) -> Tensor:
    """Return (B, 1 + tables, D): `embedded`, followed by the selected embedding rows."""
    vectors = empty((len(rows), 1 + rows.shape[1], weight.shape[1]), weight)
    _gather(_array(embedded), _array(weight), rows, vectors.numpy())
    return vectors


def table_gradient(gradients: Tensor, rows: Integers, shape: torch.Size) -> Tensor:
    """Return the table's coalesced gradient, given the gradient of `look_up`'s result."""
    n_rows, n_vectors, _ = gradients.shape
    places = np.arange(n_rows * n_vectors).reshape(n_rows, n_vectors)[:, 1:].ravel()
    return sum_by_row(rows.ravel(), gradients.flatten(0, 1), shape, places)


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().contiguous().numpy()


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
