from collections import Counter

import numpy as np
import pytest
import torch

from fastexp import InputError
from fastexp.samplers import CategoryBalancedSampler

LABELS = np.repeat(np.arange(12), [2, 3, 4, 5, 6, 7] * 2)
CATEGORIES = dict(enumerate("aaaaaabbbbcc"))


@pytest.mark.parametrize("seed", range(8))
def test_both_sides_give_the_same_batches_of_the_right_shape(seed):
    generator = np.random.default_rng(seed)
    labels, (c, p, k) = generator.integers(30, size=150), generator.integers(1, 5, 3).tolist()
    categories, sizes = labels % 7, Counter(labels)
    reference, optimized = (
        CategoryBalancedSampler(labels, categories, c, p, k, resample_labels=True, n_batches=40, seed=seed, impl=impl)
        for impl in ("reference", "optimized")
    )
    batches = list(optimized)
    assert batches == list(reference)
    for batch in np.reshape(batches, (40, c, p, k)):
        assert len({*categories[batch[:, 0, 0]]}) == c
        for block in batch:
            (category,) = {*categories[block].ravel()}
            assert len({*labels[block[:, 0]]}) == min(p, len({*labels[categories == category]}))
            for items in block:
                (label,) = {*labels[items]}
                assert len({*items}) == min(k, sizes[label])


@pytest.mark.parametrize(("weighted", "expected"), [(True, [17 / 20, 11 / 15, 5 / 12]), (False, [2 / 3] * 3)])
def test_categories_are_drawn_in_turn_without_replacement(weighted, expected):
    sampler = CategoryBalancedSampler(LABELS, CATEGORIES, 2, 2, 1, weight_categories=weighted, n_batches=20_000)
    counts = np.bincount(LABELS[np.ravel(list(sampler))]) / 20_000
    np.testing.assert_allclose(counts, np.repeat(2 * np.array(expected) / [6, 4, 2], [6, 4, 2]), atol=0.012)


def test_many_categories_are_drawn_from_the_same_distribution():
    categories = np.r_[np.zeros(100, int), np.arange(1, 301)]  # One of weight 100, and 300 of weight 1.
    sampler = CategoryBalancedSampler(np.arange(400), categories, 2, 1, 1, n_batches=40_000)
    drawn = categories[np.array(list(sampler))]
    assert (drawn[:, 0] != drawn[:, 1]).all()
    np.testing.assert_allclose((drawn == 0).mean(0), [1 / 4, 3 / 4 * 100 / 399], atol=0.008)


def test_labels_and_categories_in_any_form_give_the_same_epoch():
    names = [f"{label:02}" for label in LABELS]
    forms = [
        (LABELS, CATEGORIES),
        (torch.tensor(LABELS), CATEGORIES),
        (names, {f"{label:02}": category for label, category in CATEGORIES.items()}),
        (np.array(names), [CATEGORIES[label] for label in LABELS]),
    ]
    first, *others = (list(CategoryBalancedSampler(*form, 2, 2, 2)) for form in forms)
    assert (len(first), others) == (6, [first] * 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((CATEGORIES, 4, 2, 2), "only 3"),
        ((CATEGORIES, 2, 3, 2), "resample_labels"),
        (({0: "a"}, 1, 1, 2), "no entry for the label 1"),
        ((np.arange(len(LABELS)), 1, 1, 2), "differ between the items of the label 0"),
        (([1, 2], 1, 1, 2), "54 values"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(InputError, match=words):
        CategoryBalancedSampler(LABELS, *arguments)


def test_the_sweep_passes(cli):
    sweep = cli.clips("-m", "sampler=category_balanced", "sampler.impl=reference,optimized").succeeded()
    assert sweep.pair["verdict"] == "identical"
