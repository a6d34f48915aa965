"""The two passes of `sequences.py` over float32 logits, compiled for the CPU. They skip padded positions."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import exp, greater, kernel, reordering_kernel
from fastexp.kernels.threads import in_parts
from fastexp.losses.sequences import PEAK, SHARE, TOTAL, WEIGHTS

SUMMED_IN_FLOAT32 = 2048
PARTS_PER_THREAD = 4

Floats = NDArray[np.float32]
Logits = tuple[Floats, int, int, int]
"""Their memory, the strides of a sentence and of a position, and the size of the vocabulary. Only a slice of a vector
is known to be contiguous, which a loop needs in order to be vectorised."""


def score(
    logits: Tensor, ids: Tensor, real: Tensor, peaks: Tensor, totals: Tensor, *, smooths: bool
) -> tuple[Tensor, Tensor]:
    costs, uniform_costs = np.empty((*real.shape, ids.shape[1]), np.float32), np.zeros(real.shape, np.float32)
    arrays = ids.contiguous().numpy(), real.numpy(), peaks.numpy(), totals.numpy(), costs, uniform_costs
    in_parts(partial(_score, _flat(logits), *arrays, smooths), real.numel(), logits.shape[2], PARTS_PER_THREAD)
    return torch.from_numpy(costs), torch.from_numpy(uniform_costs)


def write_gradient(logits: Tensor, ids: Tensor, state: Tensor, upstream: Tensor, smoothing: float, out: Tensor) -> None:
    arrays = ids.contiguous().numpy(), state.contiguous().numpy(), upstream.detach().contiguous().numpy()
    work = partial(_write_gradient, _flat(logits), *arrays, smoothing, out.numpy(), out is logits)
    in_parts(work, logits.shape[0] * logits.shape[1], logits.shape[2], PARTS_PER_THREAD)


def _flat(logits: Tensor) -> Logits:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(logits.shape, logits.stride(), strict=True))
    return logits.detach().as_strided((extent,), (1,)).numpy(), logits.stride(0), logits.stride(1), logits.shape[2]


@kernel
def _row(logits: Logits, b: int, j: int) -> slice:
    _, sentence_stride, position_stride, vocab_size = logits
    start = b * sentence_stride + j * position_stride
    return slice(start, start + vocab_size)


@kernel
def _score(
    logits: Logits,
    ids: NDArray[np.int64],
    real: NDArray[np.bool_],
    peaks: Floats,
    totals: Floats,
    costs: Floats,
    uniform_costs: Floats,
    smooths: bool,
    start: int,
    stop: int,
) -> None:
    for place in range(start, stop):
        b, j = divmod(place, real.shape[1])
        if not real[b, j]:
            peaks[b, j], totals[b, j], costs[b, j] = 0, 1, 0
            continue
        row = logits[0][_row(logits, b, j)]
        peak, total, summed = _peak(row), 0.0, 0.0
        for first in range(0, len(row), SUMMED_IN_FLOAT32):
            total += _sum_of_exp(row[first : first + SUMMED_IN_FLOAT32], peak)
            if smooths:
                summed += _sum(row[first : first + SUMMED_IN_FLOAT32], peak)
        peaks[b, j], totals[b, j], log_total = peak, total, math.log(total)
        uniform_costs[b, j] = log_total - summed / len(row)
        for i in range(ids.shape[1]):
            costs[b, j, i] = log_total - (row[ids[b, i]] - peak)


@reordering_kernel
def _peak(row: Floats) -> Any:
    # If the row holds a NaN, this may be any of its values. The NaN then spoils the sum.
    peak: Any = row[0]
    for k in range(len(row)):
        peak = greater(peak, row[k])
    return peak


@reordering_kernel
def _sum_of_exp(values: Floats, peak: Any) -> Any:
    total = np.float32(0)
    for k in range(len(values)):
        total += exp(values[k], peak)
    return total


@reordering_kernel
def _sum(values: Floats, peak: Any) -> Any:
    total = np.float32(0)
    for k in range(len(values)):
        total += values[k] - peak
    return total


@kernel
def _write_gradient(
    logits: Logits,
    ids: NDArray[np.int64],
    state: Floats,
    upstream: Floats,
    smoothing: float,
    out: Floats,
    in_place: bool,
    start: int,
    stop: int,
) -> None:
    for place in range(start, stop):
        b, j = divmod(place, state.shape[1])
        own, slopes = state[b, j], out[b, j]
        if own[SHARE] == 0:
            slopes[:] = 0
            continue
        factor, weights = upstream[b] * own[SHARE], own[WEIGHTS:]
        scale = np.float32(factor * ((1 - smoothing) * weights.sum() + smoothing) / own[TOTAL])
        offset = np.float32(factor * smoothing / len(slopes))
        row, peak = logits[0][_row(logits, b, j)], own[PEAK]
        if in_place:  # Two arrays that turn out to overlap would get a scalar loop.
            for k in range(len(slopes)):
                slopes[k] = scale * exp(slopes[k], peak) - offset
        else:
            for k in range(len(slopes)):
                slopes[k] = scale * exp(row[k], peak) - offset
        for i in range(len(weights)):
            if weights[i] != 0:
                slopes[ids[b, i]] -= factor * (1 - smoothing) * weights[i]
