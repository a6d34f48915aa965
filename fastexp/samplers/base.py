"""Base classes of the samplers, whose order depends only on the seed and the epoch."""

import numpy as np

from fastexp.support.errors import check_range


class EpochSampler:
    def __init__(self, seed: int) -> None:
        check_range("seed", seed, at_least=0)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, counted from 0, whose batches the next iteration yields."""
        check_range("epoch", epoch, at_least=0)
        self.epoch = epoch

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.epoch,)))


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
