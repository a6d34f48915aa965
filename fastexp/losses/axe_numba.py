"""AXE's dynamic program and its backtrace, compiled for the CPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import kernel
from fastexp.losses.sequences import Sentences

ALIGN, SKIP_PREDICTION, SKIP_TARGET = range(3)


def best_path(costs: Tensor, sentences: Sentences, delta: float) -> tuple[Tensor, Tensor]:
    """Return each sentence's least cost, and the weight of each entry of `costs` on that path."""
    losses, weights = costs.new_empty(len(costs)), torch.zeros_like(costs)
    lengths = sentences.input_lengths.contiguous().numpy(), sentences.target_lengths.contiguous().numpy()
    table = costs.numpy()
    moves, column = np.empty((table.shape[1] + 1, table.shape[2]), np.uint8), np.empty(table.shape[2], table.dtype)
    _align(table, *lengths, table.dtype.type(delta), moves, column, losses.numpy(), weights.numpy())
    return losses, weights


@kernel
def _align(
    costs: NDArray[Any],
    input_lengths: NDArray[np.int64],
    target_lengths: NDArray[np.int64],
    delta: float,
    moves: NDArray[np.uint8],
    column: NDArray[Any],  # A(., j), overwritten from the top as j advances
    losses: NDArray[Any],
    weights: NDArray[Any],
) -> None:
    for b in range(len(costs)):
        m, n = input_lengths[b], target_lengths[b]
        column[0] = 0
        for i in range(1, n + 1):
            column[i] = column[i - 1] + delta * costs[b, 0, i]
            moves[0, i] = SKIP_TARGET
        for j in range(1, m + 1):
            cost = costs[b, j - 1]
            corner = column[0]
            column[0] += cost[0]
            moves[j, 0] = SKIP_PREDICTION
            for i in range(1, n + 1):
                best, move = corner + cost[i], ALIGN
                if column[i] + cost[0] < best:
                    best, move = column[i] + cost[0], SKIP_PREDICTION
                if column[i - 1] + delta * cost[i] < best:
                    best, move = column[i - 1] + delta * cost[i], SKIP_TARGET
                corner = column[i]
                column[i], moves[j, i] = best, move
        losses[b] = column[n]

        i, j = n, m
        while i > 0 or j > 0:
            if moves[j, i] == ALIGN:
                weights[b, j - 1, i] += 1
                i, j = i - 1, j - 1
            elif moves[j, i] == SKIP_PREDICTION:
                weights[b, j - 1, 0] += 1
                j -= 1
            else:
                weights[b, max(j - 1, 0), i] += delta
                i -= 1
