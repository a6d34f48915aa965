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
    distinct, sums = _sum_runs(packed, place_bits, values.contiguous().numpy())
    return from_rows(torch.from_numpy(distinct), torch.from_numpy(sums), shape)


@kernel
def _sum_runs(packed: Integers, place_bits: int, values: NDArray[Any]) -> tuple[Integers, NDArray[Any]]:
    n_distinct, mask = min(len(packed), 1), (1 << place_bits) - 1
    for k in range(1, len(packed)):
        n_distinct += packed[k] >> place_bits != packed[k - 1] >> place_bits
    distinct, sums = np.empty(n_distinct, np.int64), np.zeros((n_distinct, values.shape[1]), values.dtype)
    run = np.uint64(0)
    for k in range(len(packed)):
        prefetch_row(values, packed[min(k + AHEAD, len(packed) - 1)] & mask)
        run += np.uint64(packed[k] >> place_bits != packed[max(k - 1, 0)] >> place_bits)
        distinct[run], place = packed[k] >> place_bits, np.uint64(packed[k] & mask)
        for d in range(values.shape[1]):
            sums[run, d] += values[place, d]
    return distinct, sums
