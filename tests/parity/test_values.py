"""Nested values under a fixed tolerance."""

import numpy as np
import pytest
import torch

from fastexp.parity import EXACT, Tolerance
from fastexp.parity.values import as_bytes, find_difference

NAN, INF = float("nan"), float("inf")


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
    assert found is None if message is None else message in str(found)


def test_exact_allows_no_rounding():
    assert find_difference("x", values(1), values(1 + 2**-23), EXACT)


GRID = torch.arange(12.0).view(4, 3)


@pytest.mark.parametrize("view", [GRID, GRID.T, GRID[1:], GRID[2:3, 1], GRID[:0, 0], GRID[1, 1], GRID[0, 1].expand(1)])
def test_any_view_gives_the_bytes_of_its_elements(view):
    assert bytes(as_bytes(view)) == view.numpy().tobytes()
