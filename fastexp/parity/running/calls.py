"""The arguments of a call: reading them from what the user gave, and copying them with their strides."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastexp.parity.running.state import mutable_parts
from fastexp.support.errors import ArgumentError
from fastexp.support.trees import leaves, map_every_leaf

ALIGNMENT = 4096
"""A copy keeps its offset into its storage up to this many elements, since kernels depend on alignment."""


class Call:
    """One test case for `check_pair` that has keyword arguments, such as `Call(input_ids, attention_mask=mask)`.

    Args:
        *args, **kwargs: The arguments that both implementations are called with.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        words = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Call({', '.join(words)})"


def cases(inputs: Any, reference: Callable[..., Any]) -> Iterator[Call]:
    """The calls that the `inputs` of `check_pair` stand for."""
    if isinstance(inputs, str) or (isinstance(inputs, Mapping) and not _names_parameters(inputs, reference)):
        raise ArgumentError(
            "inputs must be a tuple of arguments, a fastexp.Call(*args, **kwargs), or an iterable of such cases."
        )
    if isinstance(inputs, Mapping):
        inputs = Call(**inputs)
    for case in [inputs] if isinstance(inputs, Call | tuple | Tensor | np.ndarray) else inputs:
        if isinstance(case, Call):
            call = case
        elif isinstance(case, tuple) or _lists_arguments(case, inputs, reference):
            call = Call(*case)
        elif isinstance(case, Mapping) and len(_parameters(reference)) > 1 and _names_parameters(case, reference):
            call = Call(**case)
        else:
            call = Call(case)
        # A generator cannot be copied for each call, but an iterator over its items can.
        yield Call(*map(_copyable, call.args), **{name: _copyable(value) for name, value in call.kwargs.items()})


def first_and_all(calls: Iterator[Call]) -> tuple[Call, Iterator[Call]]:
    if (first := next(calls, None)) is None:
        raise ArgumentError("inputs has no case. For a call without arguments, give the empty tuple.")
    return first, chain([first], calls)


def _copyable(value: Any) -> Any:
    return iter(list(value)) if isinstance(value, Iterator) else value


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = getattr(function, "_orig_mod", function)
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):  # Some built-in functions have none.
        return {}


def _lists_arguments(case: Any, inputs: Any, function: Callable[..., Any]) -> bool:
    """Whether to unpack a loader's batch or a list of tensors. A collate function takes the list as one argument."""
    if not isinstance(case, list) or not (isinstance(inputs, DataLoader) or {*map(type, case)} == {Tensor}):
        return False
    takes_one = [p.kind is p.VAR_POSITIONAL for p in _parameters(function).values()] == [False]
    return len(case) == 1 or not takes_one


def _names_parameters(batch: Mapping[Any, Any], function: Callable[..., Any]) -> bool:
    """Whether a dict is a batch of keywords, as a tokenizer returns, rather than one argument."""
    parameters = _parameters(function).values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return bool(names & batch.keys()) and (takes_any or batch.keys() <= names)


def named_inputs(call: Call) -> dict[str, Any]:
    """Each leaf of the arguments, by a path such as "input[0]" or "input['mask']"."""
    return dict([*leaves(call.args, "input"), *leaves(call.kwargs, "input")])


def map_inputs(change: Callable[[Any, str], Any], call: Call) -> Call:
    """Apply `change(leaf, path)` to each leaf. A tensor that was passed twice stays one object."""
    paths, changed = iter(named_inputs(call)), dict[int, Any]()

    def change_once(leaf: Any) -> Any:
        path = next(paths)
        if not isinstance(leaf, Tensor | np.ndarray):
            return change(leaf, path)
        if id(leaf) not in changed:
            changed[id(leaf)] = change(leaf, path)
        return changed[id(leaf)]

    args, kwargs = map_every_leaf(change_once, (call.args, call.kwargs))
    return Call(*args, **kwargs)


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def detached(call: Call, *, gradients: bool = True) -> Call:
    """Detach the inputs from the caller's autograd graph, without copying them."""
    return map_inputs(lambda x, _: x.detach().requires_grad_(gradients) if needs_gradient(x) else x, call)


def fresh_copy(call: Call) -> Call:
    """Copy the inputs so that a side may overwrite them. Copies keep strides, and gradients reach the originals."""
    return map_inputs(lambda leaf, _: _copy_leaf(leaf), call)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Copy.apply(leaf) if leaf.requires_grad else _copy_tensor(leaf)
    if type(leaf) is np.ndarray and not leaf.flags.forc and not leaf.dtype.hasobject:
        start, end = byte_bounds(leaf)
        array = np.ndarray(leaf.shape, leaf.dtype, bytearray(end - start), leaf.ctypes.data - start, leaf.strides)
        array[...] = leaf
        return array
    if isinstance(leaf, int | float | str | nn.Module | None):
        return leaf
    # deepcopy refuses tensors that are part of a graph, such as those in a cache of keys and values.
    tensors = {id(x): _copy_tensor(x.detach()) for x in mutable_parts([leaf]) if needs_gradient(x) and not x.is_leaf}
    try:
        return copy.deepcopy(leaf, tensors)
    except (TypeError, RuntimeError):  # Whatever cannot be copied, such as an open file, is shared.
        return leaf


def _copy_tensor(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_quantized or not tensor.numel():
        return tensor.clone()
    offset = int(tensor.storage_offset()) % ALIGNMENT
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided((span,), (1,), tensor.storage_offset() - offset).clone()
    return tensor.new_empty(0).set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _copy_tensor(tensor.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
