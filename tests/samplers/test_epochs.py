"""Loops such as Lightning's and OML's never call `set_epoch` on a batch sampler."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from fastexp import samplers

LABELS, LENGTHS = np.arange(1000) % 24, np.arange(200) % 17 + 1
MAKERS = {
    "balanced": lambda: samplers.BalancedSampler(LABELS, n_labels=8, n_instances=4),
    "balanced reference": lambda: samplers.BalancedSampler(LABELS, n_labels=8, n_instances=4, impl="reference"),
    "token budget": lambda: samplers.TokenBudgetSampler(LENGTHS, max_tokens=64),
    "shuffle": lambda: samplers.ShuffleSampler(200, 16),
    "batch shuffle": lambda: samplers.BatchShuffleSampler(200, 16),
    "block shuffle": lambda: samplers.BlockShuffleSampler(200, 16, block_size=10, window=2),
}


def epoch(make, number):
    (sampler := make()).set_epoch(number)
    return list(sampler)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_sampler_moves_on_until_set_epoch_is_called(make):
    sampler = make()
    assert [list(sampler) for _ in range(3)] == [epoch(make, number) for number in range(3)]
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == epoch(make, 1) != epoch(make, 2)


@pytest.mark.parametrize("n_workers", [0, 1])
def test_a_data_loader_gets_one_epoch_for_each_pass(n_workers):
    make = MAKERS["balanced"]
    loader = DataLoader(range(1000), batch_sampler=make(), num_workers=n_workers)
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == [epoch(make, 0), epoch(make, 1)]
