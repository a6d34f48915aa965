"""Base classes of the samplers, whose order depends only on the seed and the epoch."""

from collections.abc import Iterator

import numpy as np

from fastexp.support.errors import check_range


class EpochSampler:
    def __init__(self, seed: int) -> None:
        check_range("seed", seed, at_least=0)
        self.seed = seed
        self.epoch = 0
        self._moves_on = True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, counted from 0, whose batches the next iteration yields.

        Until this is first called, each iteration moves on to the next epoch by itself.
        """
        check_range("epoch", epoch, at_least=0)
        self.epoch, self._moves_on = epoch, False

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the indices of each batch of an epoch."""
        return self._iterate(None if self._moves_on else self.epoch)

    def _iterate(self, epoch: int | None) -> Iterator[list[int]]:
        # An epoch is used up by its first batch, since a DataLoader also makes iterators that it never reads.
        if epoch is None:
            epoch, self.epoch = self.epoch, self.epoch + self._moves_on
        yield from self._batches(np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch,))))

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        raise NotImplementedError


class FixedSizeSampler(EpochSampler):
    """Yields every item once per epoch. All batches but at most one have `batch_size` items."""

    def __init__(self, n_items: int, batch_size: int, *, seed: int = 0) -> None:
        super().__init__(seed)
        check_range("n_items", n_items, at_least=0)
        check_range("batch_size", batch_size, at_least=1)
        self.n_items = n_items
        self.batch_size = batch_size

    def __len__(self) -> int:
        return -(-self.n_items // self.batch_size)
