"""Right and wrong rewrites, for scoring checkers. Each builds a reference, a candidate and their inputs in a dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Pair = tuple[Callable[..., Any], Callable[..., Any], Any]
"""The reference, the candidate, and one tuple of arguments or a list of such."""
Build = Callable[[torch.dtype], Pair]


class Kind(NamedTuple):
    name: str
    is_right: bool
    is_held_out: bool
    build: Build


KINDS: list[Kind] = []


def right(build: Build) -> Build:
    return _register(build, is_right=True)


def wrong(build: Build) -> Build:
    return _register(build, is_right=False)


def _register(build: Build, *, is_right: bool) -> Build:
    KINDS.append(Kind(build.__name__.replace("_", " "), is_right, build.__module__.endswith("held_out"), build))
    return build


def randn(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape)).to(dtype)


def with_backward(forward: Callable[..., Tensor], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """A function with a hand-written `backward(upstream, *inputs)`, as a fused kernel has."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            return backward(*upstream, *ctx.saved_tensors)

    return Fused.apply


def scaled_gradient(x: Tensor, factor: float) -> Tensor:
    return with_backward(torch.clone, lambda upstream, _: upstream * factor)(x)


class Layers(nn.Module):
    """Named layers, and a function `run(self, *inputs)` over them."""

    def __init__(self, run: Callable[..., Any], **layers: Any) -> None:
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs: Any) -> Any:
        return self.run(self, *inputs)


def twins(
    dtype: torch.dtype, layers: Callable[[], dict[str, Any]], *runs: Callable[..., Any]
) -> tuple[nn.Module, nn.Module]:
    """Two modules with equal weights, so that a checker which shares none can be scored too."""
    reference, candidate = (Layers(run, **layers()).to(dtype) for run in runs)
    candidate.load_state_dict(reference.state_dict())
    return reference, candidate
