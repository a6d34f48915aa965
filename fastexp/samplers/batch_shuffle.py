"""The cheapest shuffle, for data that is stored in a random order already."""

from collections.abc import Iterator

import numpy as np

from fastexp.samplers.base import FixedSizeSampler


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
