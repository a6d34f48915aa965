"""The seed and the epoch, from which every sampler's order follows."""

import numpy as np

from fastexp.support.errors import check_range


class EpochSampler:
    def __init__(self, seed: int) -> None:
        check_range("seed", seed, at_least=0)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        check_range("epoch", epoch, at_least=0)
        self.epoch = epoch

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.epoch,)))


class FixedSizeSampler(EpochSampler):
    """Every item once an epoch, in batches of one size but for one."""

    def __init__(self, n_items: int, batch_size: int, *, seed: int = 0) -> None:
        super().__init__(seed)
        check_range("n_items", n_items, at_least=0)
        check_range("batch_size", batch_size, at_least=1)
        self.n_items = n_items
        self.batch_size = batch_size

    def __len__(self) -> int:
        return -(-self.n_items // self.batch_size)
