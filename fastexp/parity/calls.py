"""Calling two modules on equal inputs, weights and generator states, and comparing outputs and gradients."""

import copy
import math
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fastexp.parity import generators
from fastexp.parity.state import stand_in
from fastexp.parity.tolerance import EXACT, Tolerance
from fastexp.parity.values import coarsest_dtype, comparable, find_difference, norm
from fastexp.support.trees import leaves, map_every_leaf, map_leaves

JITTER = 1e-9
NOISE_FLOOR = 0.01
"""A gradient that is zero in theory holds rounding from the others, so it may be off by this share of what the
largest may."""


class Outcome(NamedTuple):
    difference: str | None = None
    is_tie: bool = False
    """The difference is in gradients only, and is gone in float64: rounding flipped a discrete choice."""


class _Trace(NamedTuple):
    output: Any
    gradients: dict[str, Tensor]
    afterwards: dict[str, Tensor]
    """The buffers, and the inputs that autograd does not guard, as the call left them."""


class _Running(nn.Module):
    """Lets `functional_call` hold a module's weights through the backward pass, where checkpointing needs them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def compare_calls(
    reference: nn.Module,
    candidate: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tolerance: Tolerance,
    own_buffers: Collection[str] = (),
) -> Outcome:
    """Both sides run on the candidate's weights. The candidate, the inputs and the generators are left untouched.

    The reference keeps those of its buffers that `own_buffers` names.
    """
    weights = {**dict(candidate.named_parameters()), **dict(candidate.named_buffers())}
    # A candidate that lays its weights out in another way says how they map to the reference's.
    as_reference = getattr(candidate, "as_reference", dict)
    known = {name for name, _ in (*reference.named_parameters(), *reference.named_buffers())}
    if unmatched := dict(reference.named_parameters()).keys() - as_reference(weights).keys():
        return Outcome(f"the parameter {min(unmatched)} exists only in the reference form")
    kept = {name: buffer for name, buffer in reference.named_buffers() if name in own_buffers}
    fresh_reference = stand_in(reference)

    def trace_both(reference: nn.Module, precise: bool) -> tuple[_Trace, _Trace]:
        given = weights, kept, args, kwargs
        own_weights, own_kept, *call = jittered(given, JITTER, dtype=torch.float64) if precise else given
        shared = {name: weight for name, weight in as_reference(own_weights).items() if name in known}
        expected, found = _trace(reference, shared | own_kept, *call), _trace(stand_in(candidate), own_weights, *call)
        return expected, found._replace(gradients=as_reference(found.gradients))

    expected, found = trace_both(reference, precise=False)
    autocast = [torch.empty(0, dtype=torch.get_autocast_dtype(device)) for device in _autocast_devices()]
    on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for _, leaf in leaves(expected.output))
    tf32 = [torch.empty(0, dtype=torch.float16)] if on_gpu and torch.backends.cuda.matmul.allow_tf32 else []  # 10 bits
    dtype = coarsest_dtype([args, kwargs, expected.output, autocast, tf32])
    if difference := find_difference("output", expected.output, found.output, tolerance, dtype):
        return Outcome(difference)
    for name in (name for name in expected.afterwards if name in found.afterwards and name not in kept):
        if difference := find_difference(name, expected.afterwards[name], found.afterwards[name], tolerance, dtype):
            return Outcome(f"after the call, {difference}")
    difference = _gradient_difference(expected, found, tolerance, dtype)
    finite = (gradient.isfinite().all() for trace in (expected, found) for gradient in trace.gradients.values())
    if difference is None or not all(finite) or tolerance.for_dtype(dtype) == (0, 0):
        return Outcome(difference)

    try:
        with _without_autocast():
            expected, found = trace_both(fresh_reference, precise=True)
    except (RuntimeError, TypeError, ValueError) as error:
        return Outcome(f"{difference}; a retry in float64, which would tell a tie, raised {error!r}")
    # The tolerance of float32, since either side may narrow to it internally.
    persists = find_difference("output", expected.output, found.output, tolerance, torch.float32)
    return Outcome(difference, is_tie=not (persists or _gradient_difference(expected, found, tolerance, torch.float32)))


def unlike_buffers(reference: nn.Module, candidate: nn.Module) -> set[str]:
    """Before any call, these are constants in which the sides differ. Sharing them would hide a wrong mask or table."""
    ours = dict(candidate.named_buffers())
    return {name for name, buffer in reference.named_buffers() if find_difference(name, buffer, ours.get(name), EXACT)}


def fresh_copy(tree: Any) -> Any:
    """A tensor's copy passes its gradient back to it. Whatever cannot be copied is shared."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            with torch.enable_grad():
                return leaf.clone()
        try:
            return leaf if isinstance(leaf, int | float | str | nn.Module) else copy.deepcopy(leaf)
        except (TypeError, RuntimeError):
            return leaf

    return map_every_leaf(copy_leaf, tree)


def _trace(module: nn.Module, weights: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
    """The output, and the gradients of inputs and parameters under fixed random upstream weights."""
    args, kwargs = map_leaves(Tensor, _detached, (args, kwargs))
    weights = {name: _detached(w) if w.requires_grad else w.clone() for name, w in weights.items()}
    named = [*leaves(args, "input"), *leaves(kwargs, "input"), *weights.items()]
    sources = {name: value for name, value in named if isinstance(value, Tensor) and value.requires_grad}
    own_args, own_kwargs = fresh_copy((args, kwargs))

    def forward_and_backward() -> tuple[Any, list[Tensor]]:
        output = comparable(module(*own_args, **own_kwargs))
        outputs = {path: leaf for path, leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad}
        if not outputs or not sources:
            return output, [torch.zeros_like(source) for source in sources.values()]
        upstreams = [_upstream(leaf, path) for path, leaf in outputs.items()]
        with _without_autocast():
            return output, [
                *torch.autograd.grad([*outputs.values()], [*sources.values()], upstreams, materialize_grads=True)
            ]

    swapped = {f"module.{name}": weight for name, weight in weights.items()}
    with generators.forked(), torch.enable_grad():
        output, gradients = functional_call(_Running(module), swapped, forward_and_backward)
    weights = {name: swapped[f"module.{name}"] for name in weights}  # with the buffers that the call has reassigned
    dense = {name: gradient.to_dense() for name, gradient in zip(sources, gradients, strict=True)}
    left = [*leaves(own_args, "input"), *leaves(own_kwargs, "input"), *weights.items()]
    afterwards = {name: value for name, value in left if isinstance(value, Tensor) and name not in sources}
    return _Trace(map_leaves(Tensor, Tensor.detach, output), dense, afterwards)


def _gradient_difference(expected: _Trace, found: _Trace, tolerance: Tolerance, dtype: torch.dtype) -> str | None:
    rtol, atol = tolerance.for_dtype(dtype)
    norms = filter(math.isfinite, map(norm, expected.gradients.values()))
    floored = Tolerance(rtol, max(atol, NOISE_FLOOR * rtol * max(norms, default=0)))
    for name, gradient in expected.gradients.items():
        if difference := find_difference(f"the gradient of {name}", gradient, found.gradients.get(name), floored):
            return difference
    return None


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _upstream(output: Tensor, path: str) -> Tensor:
    """Of either sign and never near zero, in steps that every floating type holds exactly."""
    if output.is_complex():
        return torch.view_as_complex(_upstream(torch.view_as_real(output.resolve_conj()), path))
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
    steps = torch.randint(-64, 64, output.shape, generator=generator) + 0.5
    return (steps / 64 + steps.sign() * (0.5 - 1 / 128)).to(output)


def jittered(tree: Any, size: float, seed: int = 0, dtype: torch.dtype | None = None) -> Any:
    """Each float moved by about that share of itself, to break exact ties; and widened, if there is a `dtype`."""
    generator = torch.Generator().manual_seed(seed)

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64).to(tensor.device)
        moved = tensor.detach().double() * (1 + size * noise)
        return moved.to(dtype or tensor.dtype).requires_grad_(tensor.requires_grad)

    return map_leaves(Tensor, move, tree)


def _autocast_devices() -> list[str]:
    return [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]


def _without_autocast() -> ExitStack:
    stack = ExitStack()
    for device in _autocast_devices():
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack
