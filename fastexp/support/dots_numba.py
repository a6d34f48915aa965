"""The dot products among a few vectors, compiled for the CPU."""

from typing import Any

from numpy.typing import NDArray

from fastexp.support.jit import reordering_kernel


@reordering_kernel
def upper_dots(vectors: NDArray[Any], dots: NDArray[Any]) -> None:
    """The upper triangle, three by three, so that each load serves three products. BLAS is slow for few vectors."""
    n, zero = len(vectors), vectors.dtype.type(0)
    for i in range(0, n, 3):
        for j in range(i, n, 3):
            i1, i2, j1, j2 = min(i + 1, n - 1), min(i + 2, n - 1), min(j + 1, n - 1), min(j + 2, n - 1)
            a, b, c, x, y, z = vectors[i], vectors[i1], vectors[i2], vectors[j], vectors[j1], vectors[j2]
            ax = ay = az = bx = by = bz = cx = cy = cz = zero
            for d in range(len(a)):
                ax, ay, az = ax + a[d] * x[d], ay + a[d] * y[d], az + a[d] * z[d]
                bx, by, bz = bx + b[d] * x[d], by + b[d] * y[d], bz + b[d] * z[d]
                cx, cy, cz = cx + c[d] * x[d], cy + c[d] * y[d], cz + c[d] * z[d]
            dots[i, j], dots[i, j1], dots[i, j2] = ax, ay, az
            dots[i1, j], dots[i1, j1], dots[i1, j2] = bx, by, bz
            dots[i2, j], dots[i2, j1], dots[i2, j2] = cx, cy, cz
