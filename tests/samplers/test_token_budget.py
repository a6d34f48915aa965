import numpy as np
import pytest
import torch

from fastexp import InputError
from fastexp.samplers import TokenBudgetSampler

IMPLS = ["reference", "optimized"]


@pytest.mark.parametrize("seed", range(150))
def test_both_sides_give_the_same_valid_batches(seed):
    rng = np.random.default_rng(seed)
    longest = rng.choice([1, 4, 30, 400])
    lengths = rng.integers(0, longest + 1, (rng.integers(1, 300), rng.integers(1, 3)))
    max_tokens = int(longest * rng.uniform(1, 25))
    options = {"max_sentences": rng.choice([None, 3, 20]), "multiple": rng.choice([1, 3, 8]), "seed": seed}
    reference, optimized = (TokenBudgetSampler(lengths, max_tokens, impl=impl, **options) for impl in IMPLS)
    for epoch in range(2):
        reference.set_epoch(epoch)
        optimized.set_epoch(epoch)
        batches = list(optimized)
        assert batches == list(reference)
        assert len(batches) == len(optimized) == len(reference)
        assert sorted(item for batch in batches for item in batch) == list(range(len(lengths)))
        assert all(0 < len(batch) <= (options["max_sentences"] or 300) for batch in batches)
        assert all(len(batch) * lengths[batch].max() <= max_tokens for batch in batches)


@pytest.mark.parametrize("impl", IMPLS)
def test_full_batch_is_cut_to_a_multiple_and_a_remainder_may_close_alone(impl):
    sampler = TokenBudgetSampler([1, 2, 3, 4, 5, 6, 30], max_tokens=36, multiple=4, impl=impl)
    assert sorted(sampler) == [[0, 1, 2, 3], [4, 5], [6]]


@pytest.mark.parametrize("impl", IMPLS)
def test_membership_follows_the_seed_and_the_epoch(impl):
    lengths = np.random.default_rng(0).integers(5, 9, (500, 2), dtype=np.uint8)

    def members(seed, epoch):
        sampler = TokenBudgetSampler(lengths, 80, seed=seed, impl=impl)
        sampler.set_epoch(epoch)
        return {frozenset(batch) for batch in sampler}

    assert members(0, 1) == members(0, 1)
    assert not members(0, 0) & members(0, 1)
    assert not members(0, 1) & members(1, 0)


def test_serves_a_data_loader():
    sampler = TokenBudgetSampler(torch.tensor([3, 1, 3, 1]), max_tokens=6)
    loader = torch.utils.data.DataLoader(range(4), batch_sampler=sampler)
    assert sorted(sorted(batch.tolist()) for batch in loader) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([[2, 3], [4, 11]], "item 1 alone has 11 tokens"), ([], "not empty"), ([1.5], "integers"), ([-1], "negative")],
)
def test_bad_lengths_are_refused(lengths, message):
    with pytest.raises(InputError, match=message):
        TokenBudgetSampler(lengths, max_tokens=10)
