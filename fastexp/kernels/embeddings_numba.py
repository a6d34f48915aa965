"""Shared CPU kernels: coalescing sparse embedding gradients, and pairwise dot products of a few vectors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import kernel, prefetch_row, reordering_kernel
from fastexp.kernels.tensors import from_rows

Integers = NDArray[np.int64]
AHEAD = 8


def sum_by_row(rows: Integers, values: Tensor, shape: torch.Size, places: Integers | None = None) -> Tensor:
    """Return a coalesced sparse gradient in which row rows[k] accumulates values[places[k]], in order of `places`."""
    # One plain sort of rows and places packed together is several times faster than an argsort.
    place_bits = len(values).bit_length()
    packed = rows << place_bits | (np.arange(len(rows)) if places is None else places)
    packed.sort()
    ordered = packed >> place_bits
    distinct = ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0]
    sums = values.new_zeros(len(distinct), values.shape[1])
    _sum_runs(ordered, packed & ((1 << place_bits) - 1), values.contiguous().numpy(), sums.numpy())
    return from_rows(torch.from_numpy(distinct), sums, shape)


@kernel
def _sum_runs(rows: Integers, places: Integers, values: NDArray[Any], sums: NDArray[Any]) -> None:
    run = 0
    for k in range(len(rows)):
        prefetch_row(values, places[min(k + AHEAD, len(rows) - 1)])
        run += rows[k] != rows[max(k - 1, 0)]
        total, value = sums[run], values[places[k]]
        for d in range(len(total)):
            total[d] += value[d]


@reordering_kernel
def upper_dots(vectors: NDArray[Any], dots: NDArray[Any]) -> None:
    """Fill the upper triangle of `vectors @ vectors.T` in 3x3 tiles, which reuse loads. BLAS is slow at this size."""
    n, zero = len(vectors), vectors.dtype.type(0)
    for i in range(0, n, 3):
        for j in range(i, n, 3):
            i1, i2, j1, j2 = min(i + 1, n - 1), min(i + 2, n - 1), min(j + 1, n - 1), min(j + 2, n - 1)
            a, b, c, x, y, z = vectors[i], vectors[i1], vectors[i2], vectors[j], vectors[j1], vectors[j2]
            ax = ay = az = bx = by = bz = cx = cy = cz = zero
            for d in range(len(a)):
                ax, ay, az = ax + a[d] * x[d], ay + a[d] * y[d], az + a[d] * z[d]
                bx, by, bz = bx + b[d] * x[d], by + b[d] * y[d], bz + b[d] * z[d]
                cx, cy, cz = cx + c[d] * x[d], cy + c[d] * y[d], cz + c[d] * z[d]
            dots[i, j], dots[i, j1], dots[i, j2] = ax, ay, az
            dots[i1, j], dots[i1, j1], dots[i1, j2] = bx, by, bz
            dots[i2, j], dots[i2, j1], dots[i2, j2] = cx, cy, cz
