"""Decorators that compile numba kernels, and intrinsics that numba lacks: float minimum and maximum, and prefetch."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fastexp.support.memory import libraries

with libraries.loading():
    import numba
    from llvmlite import ir
    from numba.core import cgutils, event
    from numba.extending import intrinsic

P = ParamSpec("P")
R = TypeVar("R")

CACHE_LINE_BYTES, MAX_PREFETCH_BYTES = 64, 512
OPTIONS = {
    "nogil": True,
    "error_model": "numpy",  # Dividing by zero then needs no branch, so such loops can be vectorised.
    "_nrt": False,  # Reference counting on each helper call would take longer than the helper.
    "forceinline": True,
}


class _Compiling(event.Listener):  # type: ignore[misc]
    """Counts what numba allocates to compile a kernel, or to load one from its cache, as the memory of libraries."""

    def on_start(self, _: Any) -> None:
        libraries.start()

    def on_end(self, _: Any) -> None:
        libraries.stop()


event.register("numba:compiler_lock", _Compiling())


def kernel(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    """Compile on first use. Kernels cannot allocate, and are serial: numba's threads crash forked loader workers."""
    try:
        return cast(Callable[P, R], numba.njit(function, cache=True, **OPTIONS, **options))
    except RuntimeError:  # No folder for the cache is writable.
        return cast(Callable[P, R], numba.njit(function, **OPTIONS, **options))


def reordering_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Like `kernel`, but sums may be reordered and fused so that they vectorise. NaN and infinity still propagate."""
    return kernel(function, fastmath={"reassoc", "contract"})


def _without_nan(name: str) -> Callable[[float, float], float]:
    def define(typing_context: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = arguments[0].type
            function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind, kind]))
            return builder.call(function, arguments, fastmath=("nnan", "nsz"))

        return a(a, a), generate

    return cast(Callable[[float, float], float], intrinsic(define))


lesser, greater = _without_nan("llvm.minnum"), _without_nan("llvm.maxnum")
"""`min` and `max` of two non-NaN floats, for use in kernels. The built-in ones keep a loop from being vectorised."""


def _define_prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_every_level, as_data = word(0), word(3), word(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, into_every_level, as_data])
        return context.get_dummy_value()

    return numba.void(numba.intp), generate


_prefetch = intrinsic(_define_prefetch)


@kernel
def prefetch(table: NDArray[Any], row: int, offset: int = 0) -> None:
    """Prefetch the cache line `offset` bytes into a row. This is only a hint, and cannot fault."""
    _prefetch(np.intp(table.ctypes.data) + np.intp(row) * table.strides[0] + offset)


@kernel
def prefetch_row(table: NDArray[Any], row: int) -> None:
    for offset in range(0, min(table.strides[0], MAX_PREFETCH_BYTES), CACHE_LINE_BYTES):
        prefetch(table, row, offset)


@kernel
def word_at(text: NDArray[np.uint8], at: Any) -> Any:
    """Load eight bytes as a little-endian word. If `at` is unsigned, that is one instruction."""
    word = np.uint64(0)
    for k in range(8):
        word |= np.uint64(text[at + np.uint64(k)]) << np.uint64(8 * k)
    return word
