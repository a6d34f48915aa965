"""Running code with other arithmetic: shaken (randomly perturbed), in float64, or with NaN in uninitialised memory.

Each is a dispatch mode, so it reaches every torch operation of the forward and the backward pass. Code outside torch,
such as NumPy or a hand-written kernel, is reached through its inputs alone.
"""

import random
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fastexp.parity.values import as_tensor, rounding_size, span
from fastexp.support.devices import Family, allows_tf32
from fastexp.support.operations import (
    asserts_on_values,
    check_values,
    name_of,
    with_float32_counters,
    written_arguments,
)

EXACT_OPERATIONS = frozenset(
    """
    clone copy cat stack index index_select index_put index_copy index_fill gather take scatter embedding where
    masked_fill masked_select masked_scatter fill flip roll repeat repeat_interleave tril triu diag_embed unsafe_view
    unsafe_split constant_pad_nd select_backward slice_backward diagonal_backward select_scatter slice_scatter
    empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided new_zeros new_ones
    new_full local_scalar_dense to_dense to_sparse coalesce sparse_coo_tensor_with_dims_and_tensors
    eq ne lt le gt ge equal isnan isinf isin any all nonzero count_nonzero unique2 searchsorted bucketize histc
    sort topk kthvalue median mode argmax argmin max min amax amin aminmax cummax cummin maximum minimum fmax fmin
    scatter_reduce index_reduce segment_reduce max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    clamp clamp_min clamp_max hardtanh hardtanh_backward relu threshold threshold_backward nan_to_num
    abs neg sign sgn floor ceil round trunc bernoulli multinomial poisson
    """.split()  # noqa: SIM905
)
"""They move, compare or choose, and round nothing. Shaking their inputs would invent noise."""
TF32_OPERATIONS: dict[str, Family] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "addbmm", "baddbmm", "addmm_activation"), "matmul"),
    **dict.fromkeys(("convolution", "cudnn_convolution"), "conv"),
    "cudnn_rnn": "rnn",
}
FILLS_FROM = 1e9
MAX_LABELS = 16
ROW_ALIGNMENT = 16
NOISE_PERIOD = 65521
"""A prime, so that the pattern of a shake never lines up with a tensor's rows."""


class Arithmetic(TorchDispatchMode):
    """A way to compute. The base class computes as usual, and notes what the code uses.

    Each raises `WouldAssert` rather than give a GPU an index or a probability that is out of range.
    """

    def __init__(self) -> None:
        super().__init__()
        self.uses_tf32 = self.has_checked_values = self.has_own_operation = False
        self.tensors_read: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing dynamo takes a second, and `applied` keeps it away anyway.

    def input(self, value: Any, path: str) -> Any:
        """Return what a run gets in place of one leaf of its arguments."""
        return value

    def weight(self, tensor: Tensor) -> Tensor:
        """Return what a run gets in place of a parameter, a buffer or another tensor of a module's state."""
        return tensor

    def applied(self) -> AbstractContextManager[object]:
        """Return the context to run in. It can be entered again, for the backward pass."""
        stack = eager()
        stack.enter_context(self)
        return stack

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        family = TF32_OPERATIONS.get(name_of(operation))
        if family and args[0].is_cuda and args[0].dtype == torch.float32:
            self.uses_tf32 |= allows_tf32(family)
        self.has_own_operation |= operation.namespace not in ("aten", "prim", "profiler")
        self.tensors_read.update(id(x) for arg in args for x in (arg if isinstance(arg, list) else [arg]))
        return self._run(operation, args, kwargs or {})

    def _run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if asserts_on_values(operation) and is_on_gpu(args):
            self.has_checked_values = True
            check_values(operation, args)
        return operation(*args, **kwargs)


class Shaken(Arithmetic):
    """Each float input of each operation that rounds is multiplied by 1 + δ, with δ uniform within its rounding.

    Runs 2k and 2k + 1 have opposite δ, so that one of them crosses any kink that is near.

    Args:
        at_least: The smallest δ to use, where the candidate is allowed a lower precision than the reference has.
        operations: Whether operations are shaken at all. Some code cannot run under a dispatch mode.
        inputs: Whether tensors among the arguments are shaken too. Arrays always are, since no mode reaches NumPy.
        labels: The paths of inputs that are shaken even if they look like labels.
    """

    def __init__(
        self,
        run: int,
        at_least: float = 0.0,
        *,
        operations: bool = True,
        inputs: bool = False,
        labels: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.coarsest_size = 0.0
        """The largest δ that was used, or 0 if nothing was shaken."""
        self._offsets, self._sign = random.Random(run // 2), (-1) ** run
        self._at_least, self._operations, self._inputs, self._labels = at_least, operations, inputs, labels

    def input(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            tensor = as_tensor(value)
            return value if tensor is None or is_label(tensor) else self._shake(tensor).numpy()
        if self._inputs and type(value) is float and path.count("[") > 1 and not value.is_integer():  # Data, in a list.
            return value * (1 + self._sign * rounding_size(torch.float64) * self._offsets.uniform(-1, 1))
        if not self._inputs or not _is_float(value) or (is_label(value) and path not in self._labels):
            return value
        return self._shake(value.detach(), whole_numbers=True).requires_grad_(value.requires_grad)

    def applied(self) -> AbstractContextManager[object]:
        return super().applied() if self._operations else nullcontext()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.aten._to_copy.default:
            dtype = kwargs.get("dtype") or args[0].dtype
            shaken: Collection[int] = [0] if dtype.is_floating_point and dtype != args[0].dtype else []
        else:
            shaken = _rounded_arguments(operation)
        return self._run(operation, [self._shake_all(x) if k in shaken else x for k, x in enumerate(args)], kwargs)

    def _shake_all(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._shake_all, argument))
        if isinstance(argument, Tensor) and argument.is_complex() and not argument.is_conj():
            return torch.view_as_complex(self._shake_all(torch.view_as_real(argument)))
        return self._shake(argument) if _is_float(argument) else argument

    def _shake(self, tensor: Tensor, *, whole_numbers: bool = False) -> Tensor:
        offset = self._offsets.randrange(NOISE_PERIOD)
        if not tensor.numel():
            return tensor
        low, high = map(float, tensor.aminmax())
        largest, limits = max(-low, high), torch.finfo(tensor.dtype)
        could_be_whole = low.is_integer() and high.is_integer() and largest * limits.eps < 1
        if could_be_whole and not whole_numbers and (low == high or _is_whole(tensor)):
            return tensor
        size = max(rounding_size(tensor.dtype), self._at_least)
        self.coarsest_size = max(self.coarsest_size, size)
        shaken = nudged(tensor, self._sign * size, offset)
        if not largest < (fills_from := min(FILLS_FROM, limits.max / 2)):
            shaken = shaken.where(tensor.abs() < fills_from, tensor)
        elif 1 - size <= largest <= 1 and not whole_numbers:  # A probability or a cosine has to remain one.
            shaken.clamp_(-1, 1)
        return _with_strides_of(tensor, shaken)


class Widened(Arithmetic):
    """Every float is a float64, whatever dtype the code asks for.

    Args:
        nudge: The relative size of a random move of inputs and weights, which breaks ties.
        labels: The paths of inputs that are moved even if they look like labels.
    """

    def __init__(self, nudge: float = 0.0, labels: Collection[str] = ()) -> None:
        super().__init__()
        self.requested: set[torch.dtype] = set()
        """The narrower dtypes that the code asked for."""
        self.constants: set[tuple[int, float]] = set()
        """The size and sum of each narrower tensor that it read. Widening cannot undo its rounding."""
        self._nudge, self._labels = nudge, labels

    def input(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            return self.input(torch.from_numpy(value.astype(np.float64)), path).numpy()
        if not _is_float(value):
            return self._widen(value, is_constant=False)
        wide = value.detach().double()
        if self._nudge and (path in self._labels or not is_label(value)):
            if wide.numel() and wide.abs().max() == 1:  # A probability or a cosine has to remain one.
                wide = wide * (1 - 2 * self._nudge)
            wide = nudged(wide, self._nudge, zlib.crc32(path.encode()) % NOISE_PERIOD)
        return wide.requires_grad_(value.requires_grad)

    def weight(self, tensor: Tensor) -> Tensor:
        wide: Tensor = self._widen(tensor, is_constant=not isinstance(tensor, torch.nn.Parameter))
        if self._nudge and _is_float(tensor) and isinstance(tensor, torch.nn.Parameter):
            # By value and not by position, since the sides may lay their weights out differently.
            return wide * (1 + self._nudge * (wide * 12345.678).sin().nan_to_num())
        return wide

    def applied(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.enter_context(super().applied())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        return stack

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.view.dtype:
            raise RuntimeError("it reinterprets the bits of a tensor")
        if operation.is_view:
            return operation(*args, **kwargs or {})
        written = written_arguments(operation)
        args = [argument if k in written else self._widen(argument) for k, argument in enumerate(args)]
        kwargs = {name: value if name == "out" else self._widen(value) for name, value in (kwargs or {}).items()}
        args, kwargs = with_float32_counters(operation, args, kwargs)
        # On CUDA, one seed gives each dtype other masks. So they are drawn in float32.
        if operation is torch.ops.aten.native_dropout.default and args[0].is_cuda and args[2] and args[1] < 1:
            mask = operation(args[0].float(), *args[1:])[1]
            return args[0] * mask / (1 - args[1]), mask
        if operation is torch.ops.aten.bernoulli_.float and args[0].is_cuda:
            return args[0].copy_(operation(torch.empty_like(args[0], dtype=torch.float32), *args[1:], **kwargs))
        return self._run(operation, args, kwargs)

    def _widen(self, value: Any, *, is_constant: bool = True) -> Any:
        if isinstance(value, list):
            return list(map(self._widen, value))
        if isinstance(value, torch.dtype) and _wider(value) != value:
            self.requested.add(value.to_real())
            return _wider(value)
        if not isinstance(value, Tensor) or _wider(value.dtype) == value.dtype:
            return value
        wide = value.to(_wider(value.dtype))
        is_accurate = value.numel() == 1 and value.dtype == torch.float32
        if is_constant and not is_accurate and (real := as_tensor(wide)) is not None and not _is_whole(real):
            self.constants.add((real.numel(), float(real.nan_to_num(0, 0, 0).abs().sum())))
        return wide


class Poisoned(Arithmetic):
    """Fills the results of `torch.empty` and the like with NaN, so that unwritten memory cannot look correct."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(operation, args, kwargs or {})
        if "empty" in name_of(operation).split("_") and _is_float(result):
            result.as_strided((result.untyped_storage().nbytes() // result.itemsize,), (1,)).fill_(torch.nan)
        return result


def eager() -> ExitStack:
    """Run compiled code eagerly. Dynamo would otherwise see a dispatch mode, and never compile that code again."""
    stack = ExitStack()
    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack


def nudged(tensor: Tensor, size: float, offset: int) -> Tensor:
    """Return a copy with each element moved by up to `size` of itself."""
    # `offset`, below NOISE_PERIOD, picks the pattern.
    pattern = _pattern("uniform", tensor.dtype, tensor.device)
    if tensor.numel() <= NOISE_PERIOD and tensor.is_contiguous():
        return tensor.addcmul(tensor, pattern.as_strided(tensor.shape, tensor.stride(), offset), value=size)
    result = _tiled(torch.empty_like(tensor), pattern, offset)
    return torch.addcmul(tensor, tensor, result, value=size, out=result)


def _with_strides_of(tensor: Tensor, values: Tensor) -> Tensor:
    """Return the values laid out as the tensor is. A kernel may need that, as attention needs a mask's rows aligned."""
    if values.stride() == tensor.stride():
        return values
    stored = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    if span(tensor) < stored.numel() or stored.numel() == 1:  # Its windows overlap, or it has no rows to align.
        return values
    strides, extent = list(tensor.stride()), span(tensor)
    for axis in reversed(range(tensor.ndim)):
        if not strides[axis] and tensor.shape[axis] > 1:  # Each repeat of an expanded tensor needs noise of its own.
            strides[axis] = -(-extent // ROW_ALIGNMENT) * ROW_ALIGNMENT
            extent = strides[axis] * tensor.shape[axis]
    return tensor.new_empty(extent).as_strided(tensor.shape, strides).copy_(values)


def is_on_gpu(values: Iterable[object]) -> bool:
    return any(isinstance(value, Tensor) and not (value.is_cpu or value.is_meta) for value in values)


@contextmanager
def masks_in_float32() -> Iterator[None]:
    """Have dropout on half-precision tensors draw the masks that it would in float32."""
    drop, attend = torch.dropout, F.scaled_dot_product_attention

    def dropout(x: Tensor, p: float, train: bool) -> Tensor:
        is_narrow = type(x) is Tensor and x.is_floating_point() and x.itemsize < 4  # Compiled code is left as it is.
        return drop(x.float(), p, train).to(x.dtype) if is_narrow and train and p else drop(x, p, train)

    def attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Each fused kernel has masks of its own. The plain one computes its weights in float32.
        drops = type(query) is Tensor and (args[3] if len(args) > 3 else kwargs.get("dropout_p"))
        with sdpa_kernel(SDPBackend.MATH) if drops else nullcontext():
            return attend(query, *args, **kwargs)

    with (
        patch.object(torch._VF, "dropout", dropout),
        patch.object(torch, "dropout", dropout),
        patch.object(F, "scaled_dot_product_attention", attention),
    ):
        yield


def random_weights(like: Tensor, offset: int) -> Tensor:
    """Return a contiguous tensor of either sign and never near zero, in steps that every float holds exactly."""
    result = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    return _tiled(result, _pattern("weights", like.dtype, like.device), offset)


def _tiled(result: Tensor, pattern: Tensor, offset: int) -> Tensor:
    """Fill `result` by repeating `pattern`, which is much faster than drawing a random number for each element."""
    n_periods, rest = divmod(result.numel(), NOISE_PERIOD)
    if n_periods:
        result.as_strided((n_periods, NOISE_PERIOD), (NOISE_PERIOD, 1)).copy_(pattern[offset : offset + NOISE_PERIOD])
    result.as_strided((rest,), (1,), n_periods * NOISE_PERIOD).copy_(pattern[offset : offset + rest])
    return result


def is_label(tensor: Tensor) -> bool:
    """Return whether a float input holds whole numbers or a few repeated values, which code may test with `==`."""
    flat = tensor.detach().flatten()
    sample = flat[:: len(flat) // 4096 | 1]
    return _is_whole(flat) or len(sample.unique()) <= min(MAX_LABELS, len(sample) // 4)


@cache
def _pattern(kind: Literal["uniform", "weights"], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return two periods of random numbers."""
    values = np.random.default_rng(len(kind)).uniform(-1, 1, NOISE_PERIOD)
    if kind == "weights":
        values = np.round(64 * values + 32 * np.sign(values)) / 64
    return torch.from_numpy(np.tile(values, 2).astype(np.float32)).to(device, dtype)


@cache
def _rounded_arguments(operation: OpOverload) -> frozenset[int]:
    if operation.is_view or name_of(operation) in EXACT_OPERATIONS:
        return frozenset()
    return frozenset(range(len(operation._schema.arguments))) - written_arguments(operation)


def _is_float(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.is_floating_point() and value.itemsize > 1 and value.layout == torch.strided and not value.is_nested


def _is_whole(tensor: Tensor) -> bool:
    if tensor.numel() > 4096:  # A glance at the last row usually spares a pass over all.
        row = tensor[(-1,) * (tensor.ndim - 1)][:64]
        if not row.equal(row.trunc()):
            return False
    return tensor.equal(tensor.trunc())


def _wider(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
