"""log and atan2 to float32 accuracy, for numba kernels. A loop that calls libm's versions is not vectorised."""

import math

import numpy as np

from fastexp.kernels.jit import reordering_kernel

SQRT_HALF_BITS, MANTISSA_BITS = 0x3F3504F3, 23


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
