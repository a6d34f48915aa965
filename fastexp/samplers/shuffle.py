"""A full shuffle."""

from collections.abc import Iterator

from fastexp.samplers.base import FixedSizeSampler


class ShuffleSampler(FixedSizeSampler):
    """A new uniform permutation in each epoch, at 8 bytes an item. The last batch may be short."""

    def __iter__(self) -> Iterator[list[int]]:
        order = self._generator().permutation(self.n_items)
        return (order[start : start + self.batch_size].tolist() for start in range(0, self.n_items, self.batch_size))
