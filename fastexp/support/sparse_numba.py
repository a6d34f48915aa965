"""Merging the gradients of repeated rows, compiled for the CPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.support.jit import kernel, prefetch_row
from fastexp.support.sparse import from_rows

Integers = NDArray[np.int64]
AHEAD = 8


def sum_by_row(rows: Integers, values: Tensor, shape: torch.Size, places: Integers | None = None) -> Tensor:
    """The coalesced gradient of a table whose row rows[k] gets values[places[k]], added in the order of the places."""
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
