"""Batches of sentences of similar length, under a token budget."""

from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastexp.protocols import Side
from fastexp.samplers.base import EpochSampler
from fastexp.support.errors import ArgumentError, check_choice, check_range

# What a batch may hold.


class Limits(NamedTuple):
    max_tokens: int
    max_sentences: int
    multiple: int


# Token-budget batching one item at a time, by the rules of fairseq's `batch_by_size`.


class ReferenceBatcher:
    def __init__(self, lengths: NDArray[np.integer], limits: Limits) -> None:
        self.lengths: list[list[int]] = lengths.tolist()
        self.limits = limits
        self.n_batches = len(self._pack(list(range(len(lengths)))))

    def __len__(self) -> int:
        return self.n_batches

    def batches(self, item_order: NDArray[np.int64], batch_order: NDArray[np.int64]) -> Iterator[list[int]]:
        batches = self._pack(item_order.tolist())
        return (batches[k] for k in batch_order)

    def _pack(self, items: list[int]) -> list[list[int]]:
        max_tokens, max_sentences, multiple = self.limits
        batches: list[list[int]] = []
        batch: list[int] = []
        longest = 0
        for item in sorted(items, key=self.lengths.__getitem__):
            size = max(self.lengths[item])
            while len(batch) == max_sentences or (len(batch) + 1) * max(longest, size) > max_tokens:
                keep = len(batch) - len(batch) % multiple if len(batch) >= multiple else len(batch)
                batches.append(batch[:keep])
                batch = batch[keep:]
                longest = max((max(self.lengths[other]) for other in batch), default=0)
            batch.append(item)
            longest = max(longest, size)
        return [*batches, batch]


# Token-budget batching that computes the batch boundaries only once.
# Items of equal lengths are interchangeable, so the boundaries among the sorted items are the same in every epoch. They
# are found from runs of equal lengths rather than item by item, and an epoch then costs one radix sort.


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


class TokenBudgetSampler(EpochSampler):
    """Yields batches of similar length under a token budget, as fairseq does, but builds them anew in each epoch.

    Items are shuffled, sorted by length, and packed in that order; then the batches are shuffled. So items of equal
    lengths change batches from epoch to epoch, while the number of batches stays the same.

    Args:
        lengths: (N,) or (N, K) integer lengths in tokens, such as source and target. Column 0 is the main sort key.
        max_tokens: The most tokens in a padded batch: its number of items times its largest length in any column.
        max_sentences: The most items in a batch. None sets no limit.
        multiple: A full batch with at least this many items is rounded down to a multiple of it.
        seed: The random seed. Together with the epoch, it determines the batches.
        impl: "reference" (plain Python) or "optimized" (NumPy). Both give identical batches.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        max_sentences: int | None = None,
        multiple: int = 8,
        seed: int = 0,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(seed)
        check_range("max_tokens", max_tokens, at_least=1)
        check_range("max_sentences", max_sentences, at_least=1)
        check_range("multiple", multiple, at_least=1)
        check_choice("impl", impl, get_args(Side))
        table = np.asarray(lengths)
        if table.ndim not in (1, 2) or not table.size or table.dtype.kind not in "iu" or table.min() < 0:
            raise ArgumentError("lengths must be non-negative integers of shape (N,) or (N, K), and not empty.")
        table = table.reshape(len(table), -1)
        if (longest := int(table.max())) > max_tokens:
            raise ArgumentError(
                f"max_tokens is {max_tokens}, but item {table.max(1).argmax()} alone has {longest} tokens. "
                f"Raise it to at least {longest}, or leave out the long items."
            )

        limits = Limits(max_tokens, max_sentences or len(table), multiple)
        self._n_items = len(table)
        self._batcher = ReferenceBatcher(table, limits) if impl == "reference" else OptimizedBatcher(table, limits)
        self.backend_used = "python" if impl == "reference" else "numpy"

    def __len__(self) -> int:
        return len(self._batcher)

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        return self._batcher.batches(generator.permutation(self._n_items), generator.permutation(len(self)))
