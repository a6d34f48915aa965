"""How every numba kernel is compiled."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first use. Kernels are serial, because numba's own threads kill forked loader workers."""
    try:
        return cast(Callable[P, R], numba.njit(function, nogil=True, cache=True))
    except RuntimeError:  # No folder for the cache is writable.
        return cast(Callable[P, R], numba.njit(function, nogil=True))
