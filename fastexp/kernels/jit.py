"""Decorators that compile numba kernels, and the intrinsics and vectorised functions that numba lacks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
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
    """Compile as `kernel` does, but sums may be reordered and fused so that they vectorise."""
    # NaN and infinity still propagate.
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


@kernel
def past_relu(value: Any, output: Any) -> Any:
    """Return the value if a ReLU with this output lets it pass, and otherwise 0. NaN passes, as in torch."""
    return np.float32(0) if output <= 0 else value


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


# Running a kernel on torch's threads from another kernel. No thread waits for the GIL, so this repays far less work.


def _define_on_threads(typing_context: Any, team: Any, work: Any, n_items: Any, arguments: Any) -> Any:
    """Have each thread of a `threads.team` call `work(*arguments, start, stop)` on its share of the items."""
    called = work.get_call_type(typing_context, (*arguments, numba.intp, numba.intp), {})
    compiled = work.dispatcher.overloads[called.args]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, size = ir.IntType(32), context.get_value_type(numba.intp)
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [values[0], *values[2:]]))
        kind = ir.FunctionType(ir.VoidType(), [shared.type])
        task = ir.Function(builder.module, kind, builder.module.get_unique_name("task"))
        task.linkage = "internal"

        def call(builder: Any, address: Any, result: Any, *given: Any) -> Any:
            pointer = ir.FunctionType(result, [value.type for value in given]).as_pointer()
            return builder.call(builder.inttoptr(address, pointer), given)

        inner = ir.IRBuilder(task.append_basic_block())
        own_team, n, packed = cgutils.unpack_tuple(inner, inner.load(task.args[0]), 3)
        k, n_threads = (inner.zext(call(inner, inner.extract_value(own_team, at), word), size) for at in (2, 3))
        bounds = [inner.udiv(inner.mul(n, part), n_threads) for part in (k, inner.add(k, size(1)))]
        context.add_linking_libs([compiled.library])
        given = [*cgutils.unpack_tuple(inner, packed, len(arguments)), *bounds]
        context.call_internal_no_propagate(inner, compiled.fndesc, called, given)
        inner.ret_void()

        n_asked, parallel = (builder.extract_value(values[0], at) for at in (0, 1))
        with builder.if_else(builder.icmp_signed(">", n_asked, size(1))) as (several, one):
            with several:
                call(builder, parallel, ir.VoidType(), task, shared, builder.trunc(n_asked, word), word(0))
            with one:
                given = [*cgutils.unpack_tuple(builder, values[3], len(arguments)), size(0), values[2]]
                context.call_internal(builder, compiled.fndesc, called, given)
        return context.get_dummy_value()

    return numba.void(team, work, numba.intp, arguments), generate


on_threads = intrinsic(_define_on_threads)


# Products of matrices so small that calling BLAS would take longer.

LANES, TILE_ROWS = 16, 4


def _define_tile(typing_context: Any, like: Any, lefts: Any, outs: Any, sizes: Any) -> Any:
    """Sum left[k] * right[k, :LANES] over k, for a few rows, in registers. All but `like` are addresses and sizes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar, indices = context.get_value_type(like.dtype), ir.VectorType(ir.IntType(32), LANES)
        vector, align = ir.VectorType(scalar, LANES), like.dtype.bitwidth // 8
        left_rows, out_rows, steps = (cgutils.unpack_tuple(builder, values) for values in arguments[1:])
        left_step, right, right_step, n_terms = steps
        totals = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(TILE_ROWS)]

        def load(address: Any, step: Any, kind: Any) -> Any:
            pointer = builder.inttoptr(builder.add(address, builder.mul(step, loop.index)), kind.as_pointer())
            return builder.load(pointer, align=align)

        with cgutils.for_range(builder, n_terms) as loop:
            row = load(right, right_step, vector)
            for total, left in zip(totals, left_rows, strict=True):
                one = builder.insert_element(
                    ir.Constant(vector, None), load(left, left_step, scalar), ir.IntType(32)(0)
                )
                term = builder.fmul(
                    builder.shuffle_vector(one, one, ir.Constant(indices, None)), row, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for total, out in zip(totals, out_rows, strict=True):
            builder.store(builder.load(total), builder.inttoptr(out, vector.as_pointer()), align=align)
        return context.get_dummy_value()

    return numba.void(like, lefts, outs, sizes), generate


_tile = intrinsic(_define_tile)


@kernel
def _rows_at(matrix: NDArray[Any], first: int, last: int, offset: int) -> tuple[Any, ...]:
    start, step = np.intp(matrix.ctypes.data) + offset, matrix.strides[0]
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return start + first * step, start + second * step, start + third * step, start + fourth * step


@kernel
def multiply(left: NDArray[Any], right: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out` with the product of as much of `left` as fits. The others need contiguous rows of whole vectors."""
    for first in range(0, len(out), TILE_ROWS):
        for offset in range(0, out.shape[1] * out.itemsize, LANES * out.itemsize):
            sizes = left.strides[1], np.intp(right.ctypes.data) + offset, right.strides[0], len(right)
            _tile(out, _rows_at(left, first, len(out) - 1, 0), _rows_at(out, first, len(out) - 1, offset), sizes)


# exp, log and atan2 to float32 accuracy, for numba kernels. A loop that calls libm's versions is not vectorised.

SQRT_HALF_BITS, MANTISSA_BITS = 0x3F3504F3, 23
EXPONENT_BIAS, LEAST_NORMAL_LOG = 127, -87.0
EXP_SERIES = tuple(
    map(np.float32, Chebyshev.interpolate(np.exp, 6, domain=[-0.35, 0.35]).convert(kind=Polynomial).coef)
)


@partial(kernel, fastmath={"contract"})
def exp(value: Any, peak: Any) -> Any:
    """Return exp(value - peak), for float32s with value <= peak: a power of two, times a polynomial of what remains."""
    x = np.float32(value - peak)
    power = np.rint(x * np.float32(1 / math.log(2)))
    r = x - power * np.float32(math.log(2))
    c0, c1, c2, c3, c4, c5, c6 = EXP_SERIES
    series = c0 + r * (c1 + r * (c2 + r * (c3 + r * (c4 + r * (c5 + r * c6)))))
    two_to_it = np.int32(np.int32(np.int32(power) + EXPONENT_BIAS) << MANTISSA_BITS).view(np.float32)
    return np.float32(0) if x < np.float32(LEAST_NORMAL_LOG) else series * two_to_it


@reordering_kernel
def log(value: np.float32) -> np.float32:
    """Take the log of a positive normal float, as 2^exponent and a mantissa near 1 whose log is 2 artanh(s)."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - SQRT_HALF_BITS) >> MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << MANTISSA_BITS)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    series = np.float32(2) + s * s * (np.float32(2 / 3) + s * s * (np.float32(2 / 5) + s * s * np.float32(2 / 7)))
    return np.float32(exponent) * np.float32(math.log(2)) + s * series if value < np.inf else value


@reordering_kernel
def log1p(value: Any) -> Any:
    """Return log(1 + value) for a float32 from 0 to 1, as the series of 2 artanh(s)."""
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
