import random

import numpy as np
import pytest
import torch
from torch import nn

from fastexp.parity import EXACT, Tolerance, generators
from fastexp.parity.calls import compare_calls
from fastexp.parity.values import find_difference

NAN, INF = float("nan"), float("inf")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def compare(reference, candidate, *inputs, tolerance=None):
    return compare_calls(Function(reference), Function(candidate), inputs, {}, tolerance or Tolerance())


def values(*numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype, requires_grad=dtype.is_floating_point)


@pytest.mark.parametrize(
    ("reference", "candidate", "message"),
    [
        (values(1, 1e-9), values(1, 2e-9), None),
        (values(0), values(1e-8), None),
        (values(1, NAN, INF), values(1, NAN, INF), None),
        ({"a": [1, "x", None]}, {"a": (1, "x", None)}, None),
        (values(1, 2), values(1, 2.01), "x[1] is 2.00999999, but 2 in the reference"),
        (values(1, 2), values(1, NAN), "x[1] is nan"),
        (values(INF, 2), values(INF, 3), "x[1] is 3"),
        (values(INF), values(-INF), "x[0] is -inf"),
        (values(1, 2), values(1, 2)[None], "has shape (1, 2)"),
        (np.array([2**60, 5]), np.array([2**60 + 1, 5]), f"x[0] is {2**60 + 1}"),
        (np.array([2**24 + 1]), np.array([2**24 + 1], np.float32), "x[0] is 16777216"),
        ([1, 2], [1], "x[1] exists only in the reference"),
        ({"a": "b"}, {"a": "c"}, "x['a'] is 'c'"),
        (values(1), None, "x is None"),
    ],
)
def test_find_difference(reference, candidate, message):
    found = find_difference("x", reference, candidate, Tolerance())
    assert found is None if message is None else message in found


def test_exact_allows_no_rounding():
    assert find_difference("x", values(1), values(1 + 2**-23), EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_gradient_one_percent_too_large_is_no_tie(dtype):
    def wrong(x):
        loss = x.float().square().sum()
        return loss + 0.01 * (loss - loss.detach())

    x = torch.randn(500, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    difference, is_tie = compare(lambda x: x.float().square().sum(), wrong, x)
    assert "the gradient of input[0]" in difference
    assert not is_tie


def test_a_backward_pass_that_ignores_its_upstream_gradient():
    class Careless(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, upstream: torch.ones_like(upstream))

    assert compare(torch.clone, Careless.apply, values(1, 2, 3))[0]


def test_another_choice_between_equals_is_a_tie():
    first, last = (lambda x: x.max(0).values), (lambda x: x.flip(0).max(0).values)
    assert compare(first, last, values(3, 1, 3)).is_tie
    assert compare(first, last, values(3, 1, 2)) == (None, False)
    assert not compare(first, last, values(3, 1, 3), tolerance=EXACT).is_tie


def test_a_nan_gradient_is_never_a_tie():
    difference, is_tie = compare(lambda x: x.norm(), lambda x: x.square().sum().sqrt(), values(0, 0))
    assert "nan" in difference
    assert not is_tie


def test_sides_share_the_generator_state_and_leave_no_trace():
    def noisy(x):
        return x.mul_(torch.rand(2)) + np.random.rand() + random.random()

    x, before = values(1, 2), generators.get_state()
    assert compare(noisy, noisy, x) == (None, False)
    assert find_difference("state", before, generators.get_state(), EXACT) is None
    assert (x.tolist(), x.grad) == ([1, 2], None)


def test_the_candidates_weights_and_buffers_are_used_and_kept():
    torch.manual_seed(0)
    reference, candidate = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2))
    assert compare_calls(reference, candidate, (torch.randn(5, 3),), {}, Tolerance()) == (None, False)
    assert candidate[1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in candidate.parameters())
