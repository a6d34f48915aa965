from fastexp.samplers import SequentialSampler, ShuffleSampler


def test_sequential_keeps_the_short_last_batch():
    sampler = SequentialSampler(5, batch_size=2)
    assert (len(sampler), list(sampler)) == (3, [[0, 1], [2, 3], [4]])


def test_shuffle_is_a_new_permutation_for_each_seed_and_epoch():
    def order(seed, epoch):
        sampler = ShuffleSampler(50, batch_size=8, seed=seed)
        sampler.set_epoch(epoch)
        assert [len(batch) for batch in sampler] == [8] * (len(sampler) - 1) + [2]
        return tuple(item for batch in sampler for item in batch)

    assert sorted(order(0, 0)) == list(range(50))
    assert order(3, 2) == order(3, 2)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3
