"""The items in their stored order."""

from collections.abc import Iterator

import numpy as np

from fastexp.samplers.base import FixedSizeSampler


class SequentialSampler(FixedSizeSampler):
    """Yields batch indices in stored order. The arguments are those of `ShuffleSampler`, but `seed` has no effect."""

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        for start in range(0, self.n_items, self.batch_size):
            yield list(range(start, min(start + self.batch_size, self.n_items)))
