"""Compiled CPU kernels that update distinct rows of an embedding table, in place and in one pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.kernels.jit import kernel, prefetch_row

Floats = NDArray[Any]
AHEAD = 8  # The rows are scattered over a large table, so each is prefetched this many iterations early.


@kernel
def sgd(table: Floats, rows: NDArray[np.int64], gradients: Floats, lr: float) -> None:
    for k in range(len(rows)):
        prefetch_row(table, rows[min(k + AHEAD, len(rows) - 1)])
        row = np.uint64(rows[k])
        for d in range(table.shape[1]):
            table[row, d] -= lr * gradients[k, d]


@kernel
def adagrad(table: Floats, sums: Floats, rows: NDArray[np.int64], gradients: Floats, lr: float, eps: float) -> None:
    for k in range(len(rows)):
        prefetch_row(table, rows[min(k + AHEAD, len(rows) - 1)])
        prefetch_row(sums, rows[min(k + AHEAD, len(rows) - 1)])
        row = np.uint64(rows[k])
        for d in range(table.shape[1]):
            total = sums[row, d] + gradients[k, d] * gradients[k, d]
            sums[row, d] = total
            table[row, d] -= lr * (gradients[k, d] / (np.sqrt(total) + eps))


@kernel
def rowwise_adagrad(
    table: Floats, sums: Floats, rows: NDArray[np.int64], gradients: Floats, lr: float, eps: float
) -> None:
    for k in range(len(rows)):
        prefetch_row(table, rows[min(k + AHEAD, len(rows) - 1)])
        row, squares = np.uint64(rows[k]), 0.0
        for d in range(table.shape[1]):
            squares += gradients[k, d] * gradients[k, d]
        sums[row] += squares / table.shape[1]
        rate = lr / (np.sqrt(sums[row]) + eps)
        for d in range(table.shape[1]):
            table[row, d] -= rate * gradients[k, d]
