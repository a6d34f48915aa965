"""The measured allowance: what it lets through, what it does not, and what it says of itself."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.rewrites import KINDS, tuning, with_backward  # noqa: F401
from fastexp import check_pair
from fastexp.parity import EXACT, sides
from fastexp.parity.values import find_difference

check = partial(check_pair, time_s=0)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.is_held_out], ids=lambda kind: kind.name)
def test_the_benchmarks_rewrites(kind, dtype):
    result = check(*kind.build(dtype))
    assert bool(result) == kind.is_right, result


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_error_of_twice_the_stated_resolution_is_found_without_float64(dtype):
    def candidate(x, factor=1.0):
        assert x.dtype != torch.float64
        return x.softmax(1) * factor

    arguments = partial(torch.softmax, dim=1), candidate, torch.randn(20, 30).to(dtype)
    result = check(*arguments)
    assert torch.finfo(dtype).eps < result.resolution["output"] < 100 * torch.finfo(dtype).eps
    assert f"An error of about {result.resolution['output']:.0e} of an output" in str(result)
    assert ("not compared in float64" in str(result)) == (dtype != torch.float32)
    assert not check(arguments[0], partial(candidate, factor=1 + 2 * result.resolution["output"]), arguments[2])


@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1e30, 1e200])
def test_the_rule_has_no_scale(scale):
    x = torch.randn(40, 40, dtype=torch.float32 if 1e-38 < scale < 1e38 else torch.float64)
    assert check(lambda x: x * scale * 0.3, lambda x: x * 0.3 * scale, x)
    assert not check(lambda x: x * scale, lambda x: x * scale * 1.001, x)


def test_another_formula_within_rounding_is_worded_apart():
    result = check(F.gelu, partial(F.gelu, approximate="tanh"), torch.randn(64, 64).bfloat16())
    assert result.difference.kind == "formula"
    assert check(F.gelu, partial(F.gelu, approximate="tanh"), torch.randn(64, 64).bfloat16(), rtol=0.01)


def test_float64_accuses_no_side_that_rounds_outside_torch_or_holds_a_rounded_table():
    def through_numpy(x):
        return torch.from_numpy(np.sin(x.numpy().astype(np.float16)).astype(x.numpy().dtype))

    x, table = torch.randn(64, 64).half(), torch.arange(64).sin().half()
    with torch.no_grad():
        outside = check(torch.sin, through_numpy, x)
    cached = check(lambda x: x * torch.arange(64).sin().to(x.dtype), lambda x: x * table, x)
    for result, reason in [(outside, "outside torch"), (cached, "other constants")]:
        assert result
        assert reason in str(result)


def test_a_less_accurate_order_of_additions_passes_with_a_note():
    exact = partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")
    result = check(lambda x: exact(x, x), lambda x: torch.cdist(x, x), torch.randn(128, 32))
    assert result
    assert "less accurate" in str(result)


@pytest.mark.parametrize("distance", [2e-5, 0])
def test_a_reference_whose_long_sums_are_off_lies_near_other_kinks(distance):
    def rows(x):  # In this layout, torch adds each channel's values one by one, in float32.
        return torch.nn.functional.batch_norm(x, None, None, training=True).relu()

    def columns(x, backward=torch.clone):
        normalised = torch.nn.functional.batch_norm(x.T[None].contiguous(), None, None, training=True)[0].T
        return with_backward(torch.clone, lambda upstream, x: backward(upstream))(normalised).relu()

    values = torch.full((20_000, 8), -7.3)
    values[:4000] += 0.5 * torch.randn(4000, 8, generator=torch.Generator().manual_seed(0))
    values[:4000:2] += 5
    values[-1] = values[:-1].double().mean(0) + distance * torch.tensor([1, -1] * 4)
    assert check(rows, columns, values)
    assert not check(rows, partial(columns, backward=lambda upstream: 1.001 * upstream), values)


def test_a_recurrent_layer_is_checked_where_torchs_flags_are_frozen(monkeypatch):
    monkeypatch.setattr("torch.backends.m.flags_frozen", lambda: True)  # As importing torch's test utilities does.
    with pytest.raises(RuntimeError, match="not allowed"):
        torch.backends.cudnn.enabled = True
    reference, candidate = torch.nn.GRU(3, 4), torch.nn.GRU(3, 4)
    candidate.load_state_dict(reference.state_dict())
    assert check(reference, candidate, torch.randn(5, 2, 3))


def test_numpy_and_python_get_their_noise_from_their_inputs():
    values = np.random.randn(5000)
    values -= values.mean()
    assert check(np.sum, lambda x: x[::-1].cumsum()[-1], values.astype(np.float32))
    assert check(sum, math.fsum, (values.tolist(),))
    assert not check(np.sum, lambda x: x[1:].sum(), values.astype(np.float32))


def test_a_backward_pass_that_ignores_its_upstream_gradient():
    assert not check(torch.clone, with_backward(torch.clone, lambda upstream, x: torch.ones_like(x)), torch.randn(3))


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-4}])
def test_another_choice_between_equals_is_a_tie_and_many_are_a_difference(options):
    first, last = (lambda x: x.max(0).values), (lambda x: x.flip(0).max(0).values)
    tied = torch.tensor([3.0, 1, 3])
    assert check(first, last, tied, **options).n_ties == 1
    assert check(first, last, torch.tensor([3.0, 1, 2]), **options).n_ties == 0
    assert "too often for ties" in str(check(first, last, [tied] * 5, **options).difference)
    assert not check(first, last, tied, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-4}])
@pytest.mark.parametrize("positive", [1.0, 0.9])
def test_moving_labels_excuses_no_fault(positive, options):
    def weighted(z, y):
        return (torch.where(y == positive, 5.0, 1.0) * (z - y).square()).mean()

    fused = with_backward(weighted, lambda upstream, z, y: (g := upstream * 2 * (z - y) / len(z), -g))
    assert not check(weighted, fused, (torch.randn(64), torch.where(torch.rand(64) < 0.5, positive, 0)), **options)


def test_a_nan_gradient_is_never_a_tie():
    assert "nan" in str(check(lambda x: x.norm(), lambda x: x.square().sum().sqrt(), torch.zeros(2)).difference)


def test_a_reference_that_does_not_repeat_itself_excuses_nothing():
    result = check(lambda x: x + np.random.default_rng().random(), lambda x: x + 0.5, torch.randn(9))
    assert result.difference.kind == "unrepeatable"


def test_sides_share_the_generator_state_and_leave_no_trace():
    def noisy(x):
        return x * torch.rand(2) + np.random.rand() + random.random()

    x, before = torch.ones(2, requires_grad=True), sides.get_random_state()
    assert check(noisy, noisy, x)
    assert find_difference("state", before, sides.get_random_state(), EXACT) is None
    assert x.grad is None


def test_other_random_draws_are_named():
    assert "Only the reference draws" in str(check(lambda: torch.rand(9), lambda: torch.ones(9), ()).difference)
    assert check(lambda: torch.rand(9), lambda: torch.rand(99)[-9:], ()).difference.kind == "random"


@torch.library.custom_op("tests::root_of_squares", mutates_args=())
def root_of_squares(x: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    if squares.dtype != torch.float32 or not torch.equal(squares, table(torch.arange(len(x)))):
        raise ValueError("the table has changed")
    return squares.sqrt() / 3


def table(ids):
    return (ids + 0.3).square()


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (1 + 2e-5, "unsettled"), (1.1, "different")])
def test_noise_that_cannot_be_measured_is_a_gap(factor, verdict):
    def reference(ids):
        return root_of_squares(ids, table(ids))

    result = check(reference, lambda ids: reference(ids) * factor, torch.arange(50))
    assert result.verdict == verdict, result
    if verdict == "unsettled":
        assert [gap.name for gap in result.not_compared] == ["noise"]
        assert "the table has changed" in str(result)
