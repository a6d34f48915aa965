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
