import math

import numpy as np
import pytest

from fastexp.kernels.elementary import atan2, log


def test_the_logarithm_is_as_exact_as_float32():
    values = np.float32([1, 0.5**0.5, 2**0.5, 1e-10, 3e38, *10 ** np.random.default_rng(0).uniform(-10, 38, 2000)])
    np.testing.assert_allclose([*map(log, values)], np.log(values.astype(float)), rtol=2e-7, atol=2e-7)
    assert log(np.float32("inf")) == math.inf
    assert math.isnan(log(np.float32("nan")))


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_the_arc_tangent_around_the_circle(size):
    angles = np.linspace(-np.pi, np.pi, 1601)
    points = [*zip(size * np.sin(angles), size * np.cos(angles), strict=True), (0.0, -1.0), (-0.0, -1.0), (1.0, 0.0)]
    np.testing.assert_allclose([atan2(*p) for p in points], [math.atan2(*p) for p in points], rtol=0, atol=3e-8)
