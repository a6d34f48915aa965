"""Attention over short sequences, compiled for the CPU, where torch's kernel spends its time on calling BLAS.

Queries are (B, T, heads, D), keys and values (B, S, 2, heads, D), and the bias broadcasts to (B, heads, T, S).
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import LANES, exp, kernel, multiply, reordering_kernel
from fastexp.kernels.tensors import as_array
from fastexp.kernels.threads import in_parts

Array = NDArray[Any]


def attend(queries: Tensor, both: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixed values, and the (B, heads, T, S) weights, padded to whole vectors."""
    (n, n_queries, n_heads, dim), n_keys = queries.shape, both.shape[1]
    mixed, weights = (
        queries.new_empty(queries.shape),
        queries.new_empty(n, n_heads, n_queries, n_keys + -n_keys % LANES),
    )
    biases = bias.detach().expand(n, n_heads, n_queries, n_keys).numpy()
    arrays = as_array(queries), as_array(both), biases, weights.numpy(), mixed.numpy()

    def work(start: int, stop: int) -> None:
        _attend(*arrays, np.zeros((dim, weights.shape[3]), arrays[0].dtype), start, stop)

    in_parts(work, n, n_heads * n_queries * n_keys * dim)
    return mixed, weights


def differentiate(upstream: Tensor, queries: Tensor, both: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the queries, and of the keys and values."""
    gradients = queries.new_empty(queries.shape), both.new_empty(both.shape)
    arrays = as_array(upstream), as_array(queries), as_array(both), as_array(weights)

    def work(start: int, stop: int) -> None:
        columns = np.zeros((queries.shape[3], weights.shape[3]), arrays[0].dtype)
        of_scores = np.empty(weights.shape[2:], columns.dtype)
        _differentiate(*arrays, gradients[0].numpy(), gradients[1].numpy(), columns, of_scores, start, stop)

    in_parts(work, len(queries), math.prod(queries.shape[1:]) * both.shape[1])
    return gradients


@kernel
def _transpose(rows: Array, columns: Array) -> None:
    for j in range(len(rows)):
        for d in range(len(columns)):
            columns[d, j] = rows[j, d]


@reordering_kernel
def _softmax(scores: Array, scale: Any, bias: Array) -> None:
    peak = scores.dtype.type(-np.inf)
    for j in range(len(bias)):
        scores[j] = scores[j] * scale + bias[j]
        peak = scores[j] if scores[j] > peak else peak
    scores[len(bias) :] = -np.inf
    peak = peak if peak > -np.inf else scores.dtype.type(0)  # A query that sees no key gets zeros, as in torch.
    total = scores.dtype.type(0)
    for j in range(len(scores)):
        scores[j] = exp(scores[j], peak) if scores.itemsize == 4 else math.exp(scores[j] - peak)
        total += scores[j]
    factor = scores.dtype.type(1 / total if total else 0)
    for j in range(len(scores)):
        scores[j] *= factor


@kernel
def _attend(
    queries: Array, both: Array, bias: Array, weights: Array, mixed: Array, columns: Array, start: int, stop: int
) -> None:
    scale = queries.dtype.type(queries.shape[3] ** -0.5)
    for b in range(start, stop):
        for head in range(queries.shape[2]):
            _transpose(both[b, :, 0, head], columns)
            multiply(queries[b, :, head], columns, weights[b, head])
            for i in range(queries.shape[1]):
                _softmax(weights[b, head, i], scale, bias[b, head, i])
            multiply(weights[b, head], both[b, :, 1, head], mixed[b, :, head])


@reordering_kernel
def _differentiate(
    upstream: Array,
    queries: Array,
    both: Array,
    weights: Array,
    of_queries: Array,
    of_both: Array,
    columns: Array,
    of_scores: Array,
    start: int,
    stop: int,
) -> None:
    scale = queries.dtype.type(queries.shape[3] ** -0.5)
    for b in range(start, stop):
        for head in range(queries.shape[2]):
            _transpose(both[b, :, 1, head], columns)
            multiply(upstream[b, :, head], columns, of_scores)
            for i in range(len(of_scores)):
                row, own, mean = of_scores[i], weights[b, head, i], queries.dtype.type(0)
                for j in range(len(row)):
                    mean += row[j] * own[j]
                for j in range(len(row)):
                    row[j] = (row[j] - mean) * own[j] * scale
            multiply(of_scores, both[b, :, 0, head], of_queries[b, :, head])
            multiply(of_scores.T, queries[b, :, head], of_both[b, :, 0, head])
            multiply(weights[b, head].T, upstream[b, :, head], of_both[b, :, 1, head])
