"""A shuffle that reads the data in long runs."""

from collections.abc import Iterator

import numpy as np

from fastexp.samplers.base import FixedSizeSampler
from fastexp.support.errors import check_range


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
