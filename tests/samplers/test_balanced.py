import os
import subprocess
import sys
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch

from fastexp import InputError
from fastexp.samplers import BalancedSampler, balanced


def random_case(seed):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, 12, generator.integers(2, 15))
    labels = generator.permutation(np.repeat(generator.choice(1000, len(sizes), replace=False) - 500, sizes))
    return labels, generator.integers(1, len(sizes) + 1), generator.integers(1, 7)


def groups(sampler):
    return np.array(list(sampler)).reshape(len(sampler), sampler.n_labels, sampler.n_instances)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("options", [{}, {"n_batches": 17}, {"cover_items": True}], ids=str)
def test_both_sides_give_identical_batches_of_distinct_labels_and_items(monkeypatch, seed, options):
    monkeypatch.setattr(balanced, "BLOCK_ITEMS", 16)
    labels, p, k = random_case(seed)
    sides = [BalancedSampler(labels, p, k, seed=seed, impl=impl, **options) for impl in ("reference", "optimized")]
    for sampler in sides:
        sampler.set_epoch(seed % 3)
    assert list(sides[0]) == list(sides[1])
    for batch in groups(sides[1]):
        assert len(set(labels[batch[:, 0]])) == p
        for items in batch:
            assert set(labels[items]) == {labels[items[0]]}
            assert len(set(items)) == min(k, (labels == labels[items[0]]).sum())


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_shows_each_label_at_most_once(seed):
    labels, p, k = random_case(seed)
    shown = labels[groups(BalancedSampler(labels, p, k))[..., 0]]
    assert len(set(shown.ravel())) == shown.size == len(set(labels)) // p * p


@pytest.mark.parametrize("seed", range(10))
def test_covering_shows_every_item_before_it_repeats_one_of_its_class(seed):
    labels, p, k = random_case(seed)
    counts = np.zeros(len(labels), int)
    for item in groups(BalancedSampler(labels, p, k, cover_items=True)).ravel():
        assert counts[item] == counts[labels == labels[item]].min()
        counts[item] += 1
    assert counts.all()


def test_every_choice_of_items_is_equally_likely():
    drawn = Counter(frozenset(batch) for batch in BalancedSampler([0] * 5, 1, 3, n_batches=5000))
    assert drawn.keys() == set(map(frozenset, combinations(range(5), 3)))
    assert all(420 < count < 580 for count in drawn.values())


@pytest.mark.parametrize(
    "convert",
    [
        list,
        torch.tensor,
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: np.array(x, np.int8) * 12,
        lambda x: np.array(x) / 3,
        lambda x: np.array(x) * 2**50,
        lambda x: np.array([2**64 - 30 + v for v in x], np.uint64),
        lambda x: [2**63 + v if v > 0 else v for v in x],
        lambda x: [f"{v + 50}" for v in x],
        lambda x: np.array([f"{v + 50}" for v in x]),
        lambda x: np.array([f"{v + 50}" for v in x], object),
    ],
)
def test_labels_of_any_kind_give_the_same_batches(convert):
    labels = np.random.default_rng(0).integers(-10, 10, 90).tolist()
    assert list(BalancedSampler(convert(labels), 4, 3)) == list(BalancedSampler(labels, 4, 3, impl="reference"))


def test_string_labels_give_the_same_batches_in_another_process():
    call = "list(BalancedSampler(list('mississippi river'), 3, 2, seed=4))"
    code = f"from fastexp.samplers import BalancedSampler; print({call})"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True)
    assert done.stdout.decode().strip() == str(eval(call))


def test_the_seed_and_the_epoch_decide_the_batches():
    sampler = BalancedSampler(np.arange(200) % 20, 4, 3)
    first = list(sampler)
    sampler.set_epoch(0)
    assert first == list(sampler) != list(BalancedSampler(np.arange(200) % 20, 4, 3, seed=1))
    sampler.set_epoch(1)
    assert list(sampler) != first


@pytest.mark.parametrize(
    ("n_classes", "given", "expected"), [(2, {}, (2, 64)), (99, {}, (16, 8)), (99, {"n_instances": 2}, (64, 2))]
)
def test_unset_sizes_fill_the_default_batch(n_classes, given, expected):
    sampler = BalancedSampler(np.arange(500) % n_classes, **given)
    assert (sampler.n_labels, sampler.n_instances) == expected


def test_classes_of_one_item_are_reported(caplog):
    assert BalancedSampler(list("aabcdd"), 2, 2).lone_items == [2, 3]
    assert "2 class(es) have one item" in caplog.text


@pytest.mark.parametrize(
    ("labels", "sizes", "message"),
    [
        ([0, 0, 1, 1], (3, 2), "n_labels is 3, but there are only 2"),
        ([0.0, 1.0, np.nan], (2, 2), r"labels\[2\] is NaN"),
        (["a", np.nan], (2, 2), r"labels\[1\] is NaN"),
        ([1, None], (2, 2), r"labels\[1\] is None"),
        ([1, "1"], (2, 2), "not int and str"),
        ([], (2, 2), "empty"),
        ([[0, 1]], (2, 2), "must be a vector"),
        ([0, 1], (2, 0), "n_instances must be at least 1"),
        ([0, 1], (1.5, 2), "n_labels must be a whole number"),
    ],
)
def test_bad_arguments_are_named(labels, sizes, message):
    with pytest.raises(InputError, match=message):
        BalancedSampler(labels, *sizes)
