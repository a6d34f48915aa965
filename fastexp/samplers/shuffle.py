"""A full shuffle."""

from collections.abc import Iterator

import numpy as np

from fastexp.samplers.base import ShufflingSampler


class ShuffleSampler(ShufflingSampler):
    """A new uniform permutation in each epoch, at 8 bytes an item. The last batch may be short."""

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        order = generator.permutation(self.n_items)
        return (order[start : start + self.batch_size].tolist() for start in range(0, self.n_items, self.batch_size))
