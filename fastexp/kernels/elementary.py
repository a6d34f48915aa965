"""exp, log and atan2 to float32 accuracy, for numba kernels. A loop that calls libm's versions is not vectorised."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from fastexp.kernels.jit import kernel, reordering_kernel

SQRT_HALF_BITS, MANTISSA_BITS = 0x3F3504F3, 23
EXPONENT_BIAS, LEAST_NORMAL_LOG = 127, -87.0
EXP_SERIES = tuple(
    map(np.float32, Chebyshev.interpolate(np.exp, 6, domain=[-0.35, 0.35]).convert(kind=Polynomial).coef)
)


@partial(kernel, fastmath={"contract"})
def exp(value: Any, peak: Any) -> Any:
    """exp(value - peak), for float32s with value <= peak: a power of two, times a polynomial of what remains."""
    x = np.float32(value - peak)
    power = np.rint(x * np.float32(1 / math.log(2)))
    r = x - power * np.float32(math.log(2))
    c0, c1, c2, c3, c4, c5, c6 = EXP_SERIES
    series = c0 + r * (c1 + r * (c2 + r * (c3 + r * (c4 + r * (c5 + r * c6)))))
    two_to_it = np.int32(np.int32(np.int32(power) + EXPONENT_BIAS) << MANTISSA_BITS).view(np.float32)
    return np.float32(0) if x < np.float32(LEAST_NORMAL_LOG) else series * two_to_it


@reordering_kernel
def log(value: np.float32) -> np.float32:
    """The log of a positive normal float, split into 2^exponent and a mantissa near 1 whose log is 2 artanh(s)."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - SQRT_HALF_BITS) >> MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << MANTISSA_BITS)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    series = np.float32(2) + s * s * (np.float32(2 / 3) + s * s * (np.float32(2 / 5) + s * s * np.float32(2 / 7)))
    return np.float32(exponent) * np.float32(math.log(2)) + s * series if value < np.inf else value


@reordering_kernel
def log1p(value: Any) -> Any:
    """log(1 + value) for a float32 from 0 to 1, as the series of 2 artanh(s)."""
    s, series = value / (np.float32(2) + value), np.float32(0)
    for power in (13, 11, 9, 7, 5, 3, 1):
        series = series * s * s + np.float32(2 / power)
    return s * series


@reordering_kernel
def atan2(y: float, x: float) -> float:
    """Reduce the angle by symmetry to within π/8 of 0, and use the Taylor series. Returns NaN at the origin."""
    is_steep = abs(y) > abs(x)
    small, large = (abs(x), abs(y)) if is_steep else (abs(y), abs(x))
    is_turned = small > (math.sqrt(2) - 1) * large
    t = (small - large if is_turned else small) / (small + large if is_turned else large)
    u = t * t
    series = 1 - u * (1 / 3 - u * (1 / 5 - u * (1 / 7 - u * (1 / 9 - u * (1 / 11 - u * (1 / 13 - u * (1 / 15)))))))
    angle = t * series + (math.pi / 4 if is_turned else 0.0)
    angle = math.pi / 2 - angle if is_steep else angle
    return math.copysign(math.pi - angle if x < 0 else angle, y)
