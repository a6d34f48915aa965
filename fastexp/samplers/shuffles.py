"""Samplers of batches of a fixed size: in stored order, or shuffled by item, by batch or by block."""

from collections.abc import Iterator

import numpy as np

from fastexp.samplers.base import FixedSizeSampler
from fastexp.support.errors import check_range

# The items in their stored order.


class SequentialSampler(FixedSizeSampler):
    """Yields batch indices in stored order. The arguments are those of `ShuffleSampler`, but `seed` has no effect."""

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        for start in range(0, self.n_items, self.batch_size):
            yield list(range(start, min(start + self.batch_size, self.n_items)))


# A full shuffle.


class ShuffleSampler(FixedSizeSampler):
    """Yields batch indices from a new uniform permutation in each epoch, which takes 8 bytes of memory per item.

    Args:
        n_items: The number of items in the dataset.
        batch_size: The number of items in a batch. One batch per epoch may be smaller.
        seed: The random seed. Together with the epoch, it determines the order.
    """

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        order = generator.permutation(self.n_items)
        return (order[start : start + self.batch_size].tolist() for start in range(0, self.n_items, self.batch_size))


# The cheapest shuffle, for data that is stored in a random order already.


class BatchShuffleSampler(FixedSizeSampler):
    """Yields batches of consecutive items, in a new order each epoch and permuted within each batch.

    It takes 4 bytes per batch, so it scales to billions of items. The arguments are those of `ShuffleSampler`.
    """

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        order = np.arange(len(self), dtype=np.min_scalar_type(len(self)))
        generator.shuffle(order)
        for batch in order:
            start = int(batch) * self.batch_size
            yield (start + generator.permutation(min(self.batch_size, self.n_items - start))).tolist()


# A shuffle that reads the data in long runs.


class BlockShuffleSampler(FixedSizeSampler):
    """Shuffles blocks of consecutive items, and then the items within each window of blocks, so that reads stay local.

    It holds one index per block and per item of the current window, so it scales to billions of items. Other
    arguments are those of `ShuffleSampler`.

    Args:
        block_size: The number of consecutive items in a block.
        window: The number of blocks whose items are mixed uniformly at a time.
    """

    def __init__(
        self, n_items: int, batch_size: int, *, block_size: int = 4096, window: int = 32, seed: int = 0
    ) -> None:
        super().__init__(n_items, batch_size, seed=seed)
        check_range("block_size", block_size, at_least=1)
        check_range("window", window, at_least=1)
        self.block_size = block_size
        self.window = window

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        starts = generator.permutation(-(-self.n_items // self.block_size)) * self.block_size
        pending = np.empty(0, np.int64)
        for first in range(0, len(starts), self.window):
            items = (starts[first : first + self.window, None] + np.arange(min(self.block_size, self.n_items))).ravel()
            pending = np.concatenate([pending, generator.permutation(items[items < self.n_items])])
            while len(pending) >= self.batch_size:
                batch, pending = pending[: self.batch_size], pending[self.batch_size :]
                yield batch.tolist()
        if len(pending):
            yield pending.tolist()
