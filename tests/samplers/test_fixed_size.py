from functools import partial

import pytest

from fastexp.samplers import BatchShuffleSampler, BlockShuffleSampler, SequentialSampler, ShuffleSampler


def test_sequential_keeps_the_short_last_batch():
    sampler = SequentialSampler(5, batch_size=2)
    assert (len(sampler), list(sampler)) == (3, [[0, 1], [2, 3], [4]])


@pytest.mark.parametrize("batch_size", [8, 40, 500])
@pytest.mark.parametrize(
    "make", [ShuffleSampler, BatchShuffleSampler, partial(BlockShuffleSampler, block_size=7, window=3)]
)
def test_a_new_permutation_for_each_seed_and_epoch(make, batch_size):
    def order(seed, epoch):
        sampler = make(101, batch_size, seed=seed)
        sampler.set_epoch(epoch)
        assert sorted(map(len, sampler)) == [101 % batch_size] + [batch_size] * (len(sampler) - 1)
        return tuple(item for batch in sampler for item in batch)

    assert sorted(order(0, 0)) == list(range(101))
    assert order(3, 2) == order(3, 2)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3


def test_block_shuffle_mixes_one_window_of_blocks_at_a_time():
    batches = list(BlockShuffleSampler(1200, 60, block_size=30, window=4))
    windows = [
        {item // 30 for item in first + second} for first, second in zip(batches[::2], batches[1::2], strict=True)
    ]
    assert [len(window) for window in windows] == [4] * 10
    assert windows[0] != {0, 1, 2, 3}
    assert {item // 30 for item in batches[0]} == windows[0]


def test_batch_shuffle_keeps_batches_contiguous():
    batches = list(BatchShuffleSampler(100, 10))
    assert sorted(map(sorted, batches)) == list(SequentialSampler(100, 10)) != list(map(sorted, batches))
    assert batches[0] != sorted(batches[0])


@pytest.mark.parametrize("make", [BlockShuffleSampler, BatchShuffleSampler])
def test_billions_of_items(make):
    sampler = make(9_000_000_000, 8192)
    largest = [max(batch) for batch, _ in zip(sampler, range(20), strict=False)]
    assert 2**32 < max(largest) < 9_000_000_000
