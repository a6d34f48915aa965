"""The items in their stored order."""

from collections.abc import Iterator

from fastexp.samplers.base import FixedSizeSampler


class SequentialSampler(FixedSizeSampler):
    """The same batches in every epoch. The last one may be short."""

    def __iter__(self) -> Iterator[list[int]]:
        for start in range(0, self.n_items, self.batch_size):
            yield list(range(start, min(start + self.batch_size, self.n_items)))
