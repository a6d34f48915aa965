"""Running a kernel on several threads.

After each operation, torch's OpenMP threads spin for some milliseconds, and would take the cores from any other pool.
So kernels run on those very threads, where torch's OpenMP library lets them, and follow `torch.set_num_threads`.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import torch

MIN_PART_ELEMENTS = 1 << 19
"""Handing a part to another thread costs 0.1 ms, which a simple loop over this many elements repays."""
MIN_THREAD_ELEMENTS = 1 << 15
"""The same for a `team`, and for torch's own operations."""
PRODUCTS_PER_ELEMENT = 16
"""BLAS does about as many multiplications while a simple loop handles one element."""
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Team = tuple[int, ...]


def in_parts(work: Callable[[int, int], object], n_items: int, elements_each: int, per_thread: int = 1) -> None:
    """Call `work(start, stop)` on ranges that cover the items. It must release the GIL to gain anything.

    With uneven items, give each thread several parts: a thread that is done takes the next.
    """
    n_threads = torch.get_num_threads()
    n_parts = min(n_threads * per_thread, n_items, n_items * elements_each // MIN_PART_ELEMENTS)
    if min(n_threads, n_parts) < 2:
        work(0, n_items)
        return
    parts = list(pairwise(n_items * k // n_parts for k in range(n_parts + 1)))
    waiting, errors = iter(parts), []

    def take_parts(_: object) -> None:
        try:
            for start, stop in waiting:
                work(start, stop)
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    if on_each_thread := _openmp("GOMP_parallel"):
        on_each_thread(TASK(take_parts), None, n_threads, 0)
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            pool.map(take_parts, range(n_threads))
    if errors:
        raise errors[0]


def team(n_elements: int) -> Team:
    """Return what `jit.on_threads` needs for so much work: a number of threads, and OpenMP's functions."""
    addresses = _addresses()
    n_threads = min(torch.get_num_threads(), n_elements // MIN_THREAD_ELEMENTS) if all(addresses) else 1
    return n_threads, *addresses


@cache
def _addresses() -> tuple[int, ...]:
    functions = map(_openmp, ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"))
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


@cache
def _openmp(name: str) -> Any:
    """Return a function of the OpenMP library in torch's builds for Linux. Elsewhere, None."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)
