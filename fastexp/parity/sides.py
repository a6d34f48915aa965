"""Turning what `check_pair` is given into two modules, cases of arguments, and the inputs to differentiate."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from fastexp.parity import generators
from fastexp.parity.calls import fresh_copy
from fastexp.parity.state import CallableModule
from fastexp.parity.values import comparable
from fastexp.support.errors import ArgumentError
from fastexp.support.trees import leaves, map_leaves

Arguments = tuple[Any, ...]
Sides = tuple[nn.Module, nn.Module]


class _Method(nn.Module):
    def __init__(self, module: nn.Module, function: Any) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *arguments: Any) -> Any:
        return self.function(self.module, *arguments)


def cases(inputs: Any) -> Iterator[Arguments]:
    if isinstance(inputs, Mapping | str):
        raise ArgumentError("inputs must be a tuple of arguments, or an iterable of such. Bind keywords with partial.")
    for case in [inputs] if isinstance(inputs, tuple | Tensor | np.ndarray) else inputs:
        is_batch = isinstance(case, list) and (isinstance(inputs, DataLoader) or {*map(type, case)} == {Tensor})
        arguments = case if isinstance(case, tuple) or is_batch else (case,)
        # A generator cannot be copied for each call, but an iterator over its items can.
        yield tuple(iter(list(value)) if isinstance(value, Iterator) else value for value in arguments)


def as_modules(reference: Any, candidate: Any, notes: list[str]) -> Sides:
    """Copies, since a call may change a module. Where their parameters match, both get the candidate's."""
    first, second = map(_as_module, (reference, candidate))
    theirs, ours = (
        dict(first.named_parameters()),
        getattr(second, "as_reference", dict)(dict(second.named_parameters())),
    )
    if _shapes(theirs) != _shapes(ours):
        notes.append(
            "The parameters differ in name or shape, so each side ran on its own. Their gradients were not compared."
        )
        return CallableModule(first.__call__), CallableModule(second.__call__)
    with torch.no_grad():
        for name, weight in theirs.items():
            weight.copy_(ours[name])
    if any(
        isinstance(m, torch.jit.ScriptModule) or parametrize.is_parametrized(m)
        for s in (first, second)
        for m in s.modules()
    ):
        notes.append("A side is scripted or parametrized, so the gradients of parameters were not compared.")
        return CallableModule(first.__call__), CallableModule(second.__call__)
    return first, second


def copied(module: nn.Module, *, with_parameters: bool = False) -> nn.Module:
    in_graphs = (value for part in module.modules() for value in vars(part).values() if needs_gradient(value))
    shared = [*in_graphs, *([] if with_parameters else module.parameters())]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def with_gradients(sides: Sides, arguments: Arguments, notes: list[str]) -> Arguments:
    """For arguments of which none asks for a gradient: the floats that both sides differentiate ask for one.

    So does the first that the reference differentiates, unless the candidate works outside autograd altogether.
    """
    trial: Arguments = map_leaves(Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), arguments)
    floats = {name: leaf for name, leaf in leaves(trial, "input") if needs_gradient(leaf)}
    expected = _differentiated(sides[0], trial, floats) if floats else []
    if not expected:
        return arguments
    for name in floats.keys() - expected:
        floats.pop(name).requires_grad_(False)
    found = _differentiated(sides[1], trial, floats)
    if lost := [name for name in expected[bool(found) :] if name not in found]:
        notes.append(f"Only the reference gives a gradient to {', '.join(lost)}. Set requires_grad if that matters.")
    for name in lost:
        floats[name].requires_grad_(False)
    return trial


def _differentiated(side: nn.Module, arguments: Arguments, floats: dict[str, Tensor]) -> list[str]:
    with generators.forked(), torch.enable_grad():
        try:
            outputs = [
                leaf for _, leaf in leaves(comparable(copied(side)(*fresh_copy(arguments)))) if needs_gradient(leaf)
            ]
        except Exception:  # It leaves autograd. If it fails without gradients too, the comparison shows that.
            return []
        try:
            upstreams = list(map(torch.ones_like, outputs))
            gradients = (
                torch.autograd.grad(outputs, [*floats.values()], upstreams, allow_unused=True) if outputs else ()
            )
        except Exception:  # The comparison must meet this too.
            return list(floats)
    return [name for name, gradient in zip(floats, gradients, strict=False) if gradient is not None]


def _as_module(side: Any) -> nn.Module:
    if isinstance(owner := getattr(side, "__self__", None), nn.Module) and hasattr(side, "__func__"):
        side = _Method(owner, side.__func__)
    if not isinstance(side, nn.Module):
        return CallableModule(side)
    if any(isinstance(weight, nn.UninitializedParameter) for weight in side.parameters()):
        raise ArgumentError("reference and candidate must have their parameters. Call a lazy module once first.")
    return copied(side, with_parameters=True)


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
