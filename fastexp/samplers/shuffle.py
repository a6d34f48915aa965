"""A full shuffle."""

from collections.abc import Iterator

import numpy as np

from fastexp.samplers.base import FixedSizeSampler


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
