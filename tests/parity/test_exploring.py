"""`explore=True` finds, from one innocent example, the faults that it does not show."""

import runpy
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastexp import Call, check_pair, losses

explore = partial(check_pair, time_s=0, explore=600)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def row_sums(x):
    return x.sum(1)


def in_whole_blocks(x):
    return x[:, : x.shape[1] // 16 * 16].sum(1)


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)).sum(1)


def squeezed(x):
    return x.sum(1, keepdim=True).squeeze()


def softmax(x):
    return x.softmax(1)


def overflowing(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


def in_one_block(x):
    return x[:, :128].sum(1)


@pytest.mark.parametrize(
    ("reference", "candidate", "words", "n_elements"),
    [
        (row_sums, in_whole_blocks, "size 63 in place of 64", 1),
        (row_sums, as_if_contiguous, "in memory", 4),
        (row_sums, squeezed, "size 1 in place of 8", 1),
        (softmax, overflowing, "scaled by 100", 16),
        (row_sums, in_one_block, "size 129 in place of 64", 129),
    ],
)
def test_a_fault_is_found_shrunk_and_written_as_a_test(reference, candidate, words, n_elements):
    x = torch.randn(8, 64)
    assert check_pair(reference, candidate, (x,), time_s=0)
    result = explore(reference, candidate, (x,))
    assert words in str(result.difference)
    assert result.reproduction == explore(reference, candidate, (x,)).reproduction

    seen, names = [], {}
    exec(result.reproduction, names)
    names["check_pair"] = lambda *args, **kwargs: seen.append(args[2]) or check_pair(*args, **kwargs)
    with pytest.raises(AssertionError):
        names["test_the_case_that_exploring_found"]()
    assert seen[0].args[0].numel() <= n_elements
    names[candidate.__name__] = reference
    names["test_the_case_that_exploring_found"]()


def test_the_shared_faults_outside_the_given_inputs(shared):
    for name, build in runpy.run_path(str(shared / "cases/rewrites.py"))["CASES"].items():
        if name.startswith(("07b", "16_")):
            assert not explore(*build()[:3])


def test_duplicates_padding_and_arrays():
    def assigned(ids, values):
        return torch.zeros(16).index_put((ids,), values)

    def gathered(logits, labels):
        return -logits.log_softmax(1).gather(1, labels[:, None]).mean()

    added = explore(lambda i, x: torch.zeros(16).index_add(0, i, x), assigned, (torch.randperm(16)[:6], torch.rand(6)))
    assert "equal rows" in str(added.difference)
    assert "-100" in str(explore(F.cross_entropy, gathered, (torch.randn(6, 10), torch.randint(10, (6,)))).difference)
    as_stored = explore(np.ravel, lambda x: x.ravel("K"), (np.random.default_rng(0).random((4, 6)),))
    assert ".numpy()" in as_stored.reproduction


def test_a_threshold_that_a_negative_example_never_reaches():
    sides = (partial(lambda x, at: torch.where(x > at, x, x.expm1()), at=at) for at in (0, 1))
    assert explore(*sides, torch.tensor([-8.0, -3.0])).verdict == "different"


@pytest.mark.parametrize("labels", [[0, 1, 2] * 3, torch.arange(9) % 3])
def test_equal_rows_within_a_label(labels):
    def spread(x, labels, floor=0.0):
        assert x.shape == (9, 4)
        assert torch.as_tensor(labels).equal(torch.arange(9) % 3)
        assert not x[0].equal(x[1])
        gap = (x[0] - x[3]).abs().sum() + (x[0] - x[6]).abs().sum()
        return gap + floor * (gap == 0)

    result = explore(spread, partial(spread, floor=1.0), (torch.randn(9, 4), labels))
    assert "equal rows within each label" in str(result.difference)


def test_equal_dimensions_stay_equal_and_the_candidate_sees_only_what_the_reference_takes():
    seen = []

    def reference(x, lengths, ids):
        assert x.shape[1] % 2 == 0
        return x.sum(1) * lengths + x.gather(1, ids).sum(1)

    def candidate(x, lengths, ids):
        seen.append((x.shape, lengths, ids))
        return reference(x, lengths, ids)

    result = explore(
        reference, candidate, (torch.randn(5, 12), torch.tensor([12, 3, 7, 1, 9]), torch.randint(12, (5, 3)))
    )
    assert result, result
    assert {0, 1, 4, 6} < {shape[0] for shape, _, _ in seen}
    assert all(shape[0] == len(n) == len(ids) and (n <= shape[1]).all() for shape, n, ids in seen)


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs"),
    [
        (lambda x: x * x.sigmoid(), F.silu, lambda: Call(torch.randn(4, 6, 8))),
        (lambda p: 1 - p[:, :1], lambda p: p[:, 1:].sum(1, keepdim=True), lambda: Call(torch.rand(4, 6).softmax(1))),
        (lambda a, b: torch.einsum("ij,kj->ik", a, b), F.linear, lambda: Call(torch.randn(4, 6), torch.randn(5, 6))),
    ],
)
def test_right_rewrites_pass(reference, candidate, inputs):
    with torch.no_grad():
        result = explore(reference, candidate, inputs())
    assert result, result
    assert result.n_cases > 20


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def test_a_gradient_that_is_all_rounding_is_no_alarm_but_an_underflow_is():
    assert explore(attention, F.scaled_dot_product_attention, tuple(torch.randn(3, 2, 2, 5, 4)), explore=5)

    def norm(x, dtype):
        return (x.to(dtype).square().mean(1) + 1e-12).sqrt().float()

    with torch.no_grad():
        result = explore(
            partial(norm, dtype=torch.float32), partial(norm, dtype=torch.half), (torch.randn(4, 6),), rtol=0.01
        )
    assert "scaled by" in str(result.difference)


def test_a_size_that_could_take_too_long_is_never_tried(monkeypatch):
    clock, sizes = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def cubic(x):
        sizes.append(len(x))
        clock[0] += 1e-8 * len(x) ** 3
        return x.sum()

    assert "Time ran out before another" in str(explore(cubic, torch.sum, (torch.randn(8),)).require())
    assert max(sizes) == 257


def sentences(n_targets, lengths):
    return torch.randn(4, 12, 20), torch.randint(1, 20, (4, n_targets)), torch.tensor([12, 10, 11, 12]), lengths


def sound_events():
    target = torch.randn(2, 7, 6, 4, 5)
    slots = torch.tensor([1, 2, 2, 3, 3, 3])[:, None]
    target[:, :, :, 0] = torch.randint(4, (2, 7, 1, 5)) == slots
    return torch.randn(2, 7, 45, requires_grad=True), target


@pytest.mark.parametrize(
    ("loss", "inputs"),
    [
        (losses.axe_loss, lambda: sentences(6, torch.tensor([6, 3, 4, 5]))),
        (losses.ctc_loss, lambda: sentences(6, torch.tensor([6, 3, 4, 5]))),
        (losses.oaxe_loss, lambda: sentences(12, torch.tensor([12, 10, 11, 12]))),
        (losses.triplet_loss, lambda: (torch.randn(16, 8), torch.arange(16) // 4)),
        (partial(losses.triplet_loss, mining="all"), lambda: (torch.randn(16, 8), torch.arange(16) // 4)),
        (losses.adpit_loss, sound_events),
        (partial(losses.adpit_loss, backend="torch"), sound_events),
    ],
)
@pytest.mark.slow
def test_our_own_losses_raise_no_alarm(loss, inputs):
    assert explore(partial(loss, impl="reference"), loss, inputs(), explore=10).require().n_cases > 10


def test_a_module_keeps_its_state_and_says_which_sizes_are_fixed():
    reference, candidate = (nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)) for _ in "ab")
    result = explore(reference, candidate, (torch.randn(8, 6),))
    assert "every other size for 6" in str(result.require())
    assert candidate[1].num_batches_tracked == 0


def test_what_was_not_explored_is_said():
    assert explore(abs, abs, (3,)).not_compared == ["any derived case"]
    assert "Time ran out" in str(explore(row_sums, row_sums, (torch.randn(4, 4),), explore=1e-9))
