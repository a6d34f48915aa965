"""A full shuffle."""

from collections.abc import Iterator

from fastexp.samplers.base import EpochSampler
from fastexp.support.errors import check_range


class ShuffleSampler(EpochSampler):
    """A new uniform permutation in each epoch, at 8 bytes an item. The last batch may be short."""

    def __init__(self, n_items: int, batch_size: int, *, seed: int = 0) -> None:
        super().__init__(seed)
        check_range("n_items", n_items, at_least=0)
        check_range("batch_size", batch_size, at_least=1)
        self.n_items = n_items
        self.batch_size = batch_size

    def __len__(self) -> int:
        return -(-self.n_items // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._generator().permutation(self.n_items)
        return (order[start : start + self.batch_size].tolist() for start in range(0, self.n_items, self.batch_size))
