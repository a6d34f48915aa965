"""The items in their stored order."""

from collections.abc import Iterator

from fastexp.support.errors import check_range


class SequentialSampler:
    """The same batches in every epoch. The last one may be short."""

    def __init__(self, n_items: int, batch_size: int) -> None:
        check_range("n_items", n_items, at_least=0)
        check_range("batch_size", batch_size, at_least=1)
        self.n_items = n_items
        self.batch_size = batch_size

    def __len__(self) -> int:
        return -(-self.n_items // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        pass

    def __iter__(self) -> Iterator[list[int]]:
        for start in range(0, self.n_items, self.batch_size):
            yield list(range(start, min(start + self.batch_size, self.n_items)))
