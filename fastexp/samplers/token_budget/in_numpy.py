"""Token-budget batching that computes the batch boundaries only once.

Items of equal lengths are interchangeable, so the boundaries among the sorted items are the same in every epoch. They
are found from runs of equal lengths rather than item by item, and an epoch then costs one radix sort.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastexp.samplers.token_budget.limits import Limits


class OptimizedBatcher:
    def __init__(self, lengths: NDArray[np.integer], limits: Limits) -> None:
        shape = tuple(int(side.max()) + 1 for side in lengths.T)
        keys = np.ravel_multi_index(tuple(lengths.T.astype(np.intp)), shape)
        self.keys = keys.astype(np.min_scalar_type(keys.max()))  # NumPy sorts up to 16 bits by radix.
        distinct, counts = np.unique(self.keys, return_counts=True)
        sizes = np.max(np.unravel_index(distinct.astype(np.intp), shape), axis=0)
        self.bounds = _cut(sizes.tolist(), counts.cumsum().tolist(), limits)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batches(self, item_order: NDArray[np.int64], batch_order: NDArray[np.int64]) -> Iterator[list[int]]:
        items = item_order[np.argsort(self.keys[item_order], kind="stable")]
        return (items[self.bounds[k] : self.bounds[k + 1]].tolist() for k in batch_order.tolist())


def _cut(run_sizes: list[int], run_ends: list[int], limits: Limits) -> list[int]:
    """Return the batch boundaries, from 0 to the number of items, given the sorted runs of equally long items."""
    n_items = run_ends[-1]
    bounds, first_run = [0], 0
    while (start := bounds[-1]) < n_items:
        while run_ends[first_run] <= start:
            first_run += 1
        stop, longest = start, 0
        for run in range(first_run, len(run_ends)):
            longest = max(longest, run_sizes[run])
            room = min(limits.max_tokens // longest if longest else n_items, limits.max_sentences)
            stop = max(stop, min(start + room, run_ends[run]))
            if stop < run_ends[run]:
                break
        count = stop - start
        if stop < n_items and count >= limits.multiple:
            count -= count % limits.multiple
        bounds.append(start + count)
    return bounds
