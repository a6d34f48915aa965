import math

import numpy as np
import pytest

from fastexp.kernels.jit import atan2, exp, log, log1p


def test_the_logarithm_is_as_exact_as_float32():
    values = np.float32([1, 0.5**0.5, 2**0.5, 1e-10, 3e38, *10 ** np.random.default_rng(0).uniform(-10, 38, 2000)])
    np.testing.assert_allclose([*map(log, values)], np.log(values.astype(float)), rtol=2e-7, atol=2e-7)
    assert log(np.float32("inf")) == math.inf
    assert math.isnan(log(np.float32("nan")))


def test_the_exponential_down_to_underflow():
    values, peak = -np.float32([0, *np.random.default_rng(0).uniform(0, 80, 2000)]), np.float32(0)
    errors = np.array([exp(value, peak) for value in values]) / np.exp(values.astype(float)) - 1
    assert (np.abs(errors) < 2e-7 * (1 - values)).all()  # The argument's own rounding grows with it.
    assert exp(np.float32(-200), peak) == exp(np.float32("-inf"), peak) == 0


def test_log1p_keeps_its_digits_near_zero():
    values = np.float32([0, 1, *10 ** np.random.default_rng(0).uniform(-30, 0, 2000)])
    np.testing.assert_allclose([*map(log1p, values)], np.log1p(values.astype(float)), rtol=3e-7)


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_the_arc_tangent_around_the_circle(size):
    angles = np.linspace(-np.pi, np.pi, 1601)
    points = [*zip(size * np.sin(angles), size * np.cos(angles), strict=True), (0.0, -1.0), (-0.0, -1.0), (1.0, 0.0)]
    np.testing.assert_allclose([atan2(*p) for p in points], [math.atan2(*p) for p in points], rtol=0, atol=3e-8)
