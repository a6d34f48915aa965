"""`check_distribution` passes right random rewrites, and names what is wrong with the others."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, TensorDataset

from benchmarks.distributions import REWRITES, alarms, gumbel_max, multinomial, shuffled
from fastexp import InputError, check_distribution, check_pair
from fastexp.samplers import BalancedSampler

GENERATOR = torch.Generator().manual_seed(0)
X, P = torch.randn(8, 16, generator=GENERATOR), torch.randn(100, 10, generator=GENERATOR).softmax(1)
Y = torch.arange(8) % 4


def check(reference, candidate, *inputs, n_draws=600, **options):
    return check_distribution(reference, candidate, inputs, n_draws=n_draws, time_s=0, **options)


def dropout(x):
    return F.dropout(x, 0.3)


def noisy(x):
    return x + 0.01 * torch.randn_like(x)


def thinned():
    return [k for k in range(30) if random.random() < 0.3]


def flipped(*choices):
    return [x.flip(-1) if choice else x for x, choice in zip((X[None], (X > 0).long()), choices, strict=True)]


@pytest.mark.parametrize("name", REWRITES)
def test_the_benchmarks_rewrites(name):
    assert alarms(name, seed=0, n_draws=3000) != REWRITES[name].is_right


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs"),
    [
        (dropout, lambda x: x * (torch.rand(x.shape) > 0.3) * (1 / 0.7), [X]),
        (dropout, lambda x: x * (torch.rand(x.shape) > 0.3) / 0.7, [X.bfloat16()]),
        (noisy, lambda x: torch.normal(x, 0.01), [X]),
        (thinned, lambda: np.flatnonzero(np.random.rand(30) < 0.3), []),
        (random.shuffle, np.random.shuffle, [list(range(6))]),
        (lambda rng: rng.random(5) < 0.5, lambda rng: rng.random(5) > 0.5, [np.random.default_rng(0)]),
        (lambda: flipped(*[random.random() < 0.5] * 2), lambda: flipped(*[np.random.rand() < 0.5] * 2), []),
        (lambda: {"word": random.choice(["a", "bb"])}, lambda: {"word": ["a", "bb"][random.getrandbits(1)]}, []),
        (RandomSampler(range(9)), DistributedSampler(range(9), 1, 0), []),
    ],
)
def test_right_rewrites_pass(reference, candidate, inputs):
    result = check(reference, candidate, *inputs, n_draws=1500)
    assert result, result
    assert "The same in distribution" in str(result)


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs", "words"),
    [
        (dropout, lambda x: x * (torch.rand(x.shape) > 0.3) * (1.01 / 0.7), [X], "leaves the range"),
        (dropout, lambda x: x * (torch.rand(16) > 0.3) / 0.7, [X], "16"),
        (noisy, lambda x: torch.normal(x, 0.011), [X], "standardised"),
        (noisy, lambda x: noisy(x) * (torch.nan if random.random() < 0.03 else 1), [X], "NaN"),
        (multinomial, lambda p: gumbel_max(p**1.2), [P], "output"),
        (multinomial, lambda p: p.argmax(1), [P], "same result at every call"),
        (shuffled, lambda n: np.random.randint(n, size=n), [9], "repeats a value|no permutation"),
        (shuffled, lambda n: np.roll(np.arange(n), random.randrange(n)), [9], "output"),
        (shuffled, lambda n: shuffled(n)[1:], [9], "lacks the shape"),
        (thinned, lambda: np.sort(np.random.permutation(30)[:9]), [], "absent"),
        (lambda: flipped(*[random.random() < 0.5] * 2), lambda: flipped(*np.random.rand(2) < 0.5), [], "output.1"),
        (lambda: (X[k := shuffled(8)], Y[k]), lambda: (X[shuffled(8)], Y[shuffled(8)]), [], "pairs of items"),
        (lambda x: random.sample(x, 4), lambda x: random.shuffle(x) or x[:], [[0, 1, 2, 3]], "changes its inputs"),
        (lambda: torch.rand(4) < 0.5, lambda: torch.rand(4).round(), [], "dtype"),
        (random.random, lambda: 1 / (random.random() > 0.1), [], "raised ZeroDivisionError"),
    ],
)
def test_wrong_rewrites_are_named(reference, candidate, inputs, words):
    with pytest.raises(AssertionError, match=f"(?s)DIFFERENT.*({words})"):
        check(reference, candidate, *inputs).require()


def test_the_stated_bias_is_found_and_a_fifth_of_it_is_not():
    def coins(p):
        return lambda: np.random.rand(50) < p

    bias = check(coins(0.2), coins(0.2)).resolution["overall"]
    assert sum(bool(check(coins(0.2), coins(0.2 * (1 + bias)), seed=seed).difference) for seed in range(10)) >= 9
    assert sum(not check(coins(0.2), coins(0.2 * (1 + bias / 5)), seed=seed) for seed in range(10)) <= 2


def test_false_alarms_stay_within_a_large_stated_rate():
    results = [check(shuffled, torch.randperm, 5, n_draws=64, false_alarm_rate=0.2, seed=seed) for seed in range(40)]
    assert sum(result.verdict == "different" for result in results) <= 8


def test_loaders_and_samplers_are_left_as_they_were():
    data, sampler = TensorDataset(X, Y), BalancedSampler(np.arange(60) % 10, 2, 3)
    loader = DataLoader(data, 3, shuffle=True, generator=torch.Generator().manual_seed(1))
    before = loader.generator.get_state(), torch.get_rng_state()
    assert check(loader, DataLoader(data, 3, sampler=SubsetRandomSampler(range(8))), n_draws=100, allow="small_bias")
    assert check(sampler, lambda: np.random.permutation(60)[:30].reshape(5, 6), select=np.sort, n_draws=100).difference
    assert list(sampler) == list(BalancedSampler(np.arange(60) % 10, 2, 3))
    assert all(map(torch.equal, before, (loader.generator.get_state(), torch.get_rng_state())))


def test_modules_run_on_the_same_weights():
    reference, candidate = (nn.Sequential(nn.Linear(16, 4), nn.Dropout(0.2)) for _ in "ab")
    assert "candidate's weights" in str(check(reference, candidate, X).require())
    assert not check(reference, candidate, X, weights="own")


def test_what_it_could_not_see_is_no_pass():
    assert "not random" in check(lambda x: x / 3, lambda x: x * (1 / 3), X).not_compared[0]
    assert "empty or None" in check(lambda: None, lambda: None).not_compared[0]
    assert "gross bias" in check(shuffled, shuffled, 20, n_draws=32).not_compared[0]
    rare = check(lambda: np.random.rand(4), lambda: np.random.rand(4 + (random.random() < 0.003)))
    assert "lacks the shape (4,)" in rare.not_compared[0]
    assert (rare.verdict, rare.not_compared[0].name) == ("unsettled", "rare_events")


def test_check_pair_points_here():
    result = check_pair(multinomial, gumbel_max, (P,), time_s=0)
    assert result.difference.kind == "random"
    assert "check_distribution" in str(result.difference)


@pytest.mark.parametrize("options", [{"n_draws": 5}, {"false_alarm_rate": 0}, {"select": 3}])
def test_bad_arguments_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        check(shuffled, shuffled, 3, **options)
