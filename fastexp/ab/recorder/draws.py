"""Random numbers in training: noting how they are drawn, and taking them away if two scripts draw other ones."""

import ctypes
import random
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ...support.devices import generator_states, listed_states, seed_torch, set_generator_states
from ...support.fingerprints import uniform
from ...support.step_hooks import replace, unseen
from . import settings

DROPOUTS = {"dropout": 1.0, "feature_dropout": 0.7, "alpha_dropout": 0.5, "feature_alpha_dropout": 0.3}
"""Each kind weighs its rate otherwise, so that none passes for another."""
NOISES = {"bernoulli", "rand", "randn", "normal", "uniform", "exponential"}


@dataclass
class Drawn:
    """What the forward passes of a step drew."""

    digest: int = 0
    """Of the generator's state at each draw, and of the tensor's layout."""
    dropouts: dict[str, int] = field(default_factory=dict)
    """The elements that went through dropout, by the width of their last axis."""
    noises: dict[str, bool] = field(default_factory=dict)
    """The other random operations, if they were taken away."""
    is_replayed: bool = True
    """Whether each draw in a recomputed forward pass repeated one of the first."""


class Draws:
    def __init__(self, kind: settings.Draws, phase: Callable[[], str | None]) -> None:
        self.kind, self._phase = kind, phase
        self.drawn, self._states, self._n_steps = Drawn(), set[int](), 0

    def install(self, is_eager: bool) -> None:
        if self.kind != "real":
            replace(_MapDatasetFetcher, "fetch", _fetch_seeded)
        if self.kind != "real" or is_eager:
            replace(torch.nn.functional, "scaled_dot_product_attention", self._attend, traceable=True)
            for name, weight in DROPOUTS.items():
                for owner in (torch, torch._VF):
                    replace(owner, name, partial(self._drop, weight, False), traceable=True)
                    replace(owner, f"{name}_", partial(self._drop, weight, True), traceable=True)

    def take(self) -> Drawn:
        drawn, self.drawn = self.drawn, Drawn()
        self._n_steps += 1
        return drawn

    def draw(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Run a random operation."""
        phase, name = self._phase(), operation.overloadpacket.__name__.removesuffix("_like").strip("_")
        if not phase:
            return operation(*args, **kwargs)
        if self.kind != "real" and name in NOISES and not kwargs.get("generator"):
            self.drawn.noises[name] = True
            return self._draw_by_row(operation, args, kwargs)
        before, result = random_state(), operation(*args, **kwargs)
        if random_state() != before and phase == "backward":
            self.drawn.is_replayed &= before in self._states
        elif random_state() != before:
            self._states.add(before)
            layout = (result.shape, result.stride()) if isinstance(result, Tensor) and result.numel() else ()
            self.drawn.digest = zlib.crc32(f"{before} {layout}".encode(), self.drawn.digest)
        return result

    def _draw_by_row(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Draw each row from one seed, which follows the step. So a row's noise does not depend on its batch."""
        states, result = generator_states(), operation(*args, **kwargs)
        for row in range(len(result) if result.ndim else 0):
            seed_torch(self._n_steps)
            own = [_row_of(value, row, result) for value in args]
            result[row : row + 1] = operation(*own, **kwargs)
        set_generator_states(states)
        return result

    def _count(self, width: int, n_elements: int) -> None:
        if not torch.compiler.is_compiling() and self._phase() != "backward":
            self.drawn.dropouts[str(width)] = self.drawn.dropouts.get(str(width), 0) + int(n_elements)

    def _drop(self, weight: float, in_place: bool, original: Any, x: Tensor, p: float, train: bool) -> Any:
        if not (train and p and x.ndim) or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return original(x, p, train)
        factor: Any = 1 + weight * p
        if self.kind == "by_feature":
            # One number would pass through a linear layer unchanged, and hide dropout that has moved across it.
            with unseen():
                is_attention = x.numel() and x.amin() >= 0 and (x.sum(-1) - 1).abs().median() < 1e-2
                varied = factor + weight * p / 2 * uniform(3, 0, x.shape[-1], 1, torch.device("cpu"))[:, 0]
            factor = factor if is_attention else varied.to(x.dtype).to(x.device)
        self._count(x.shape[-1], x.numel())
        if self.kind == "real":
            return original(x, p, train)
        return x.mul_(factor) if in_place else x * factor

    def _attend(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        if p := given.get("dropout_p"):
            self._count(given["key"].shape[-2], given["query"][..., 0].numel() * given["key"].shape[-2])
        return original(**given | {"dropout_p": 0.0}) * (1 + p) if p and self.kind != "real" else original(**given)


def random_state() -> int:
    """Return a digest of torch's generators."""
    states = listed_states(generator_states())
    return zlib.crc32(b"".join(ctypes.string_at(state.untyped_storage().data_ptr(), len(state)) for state in states))


def _row_of(argument: Any, row: int, result: Tensor) -> Any:
    if isinstance(argument, Tensor) and argument.ndim == result.ndim:
        return argument.expand_as(result)[row : row + 1].contiguous()
    return [1, *argument[1:]] if isinstance(argument, list) else argument


def _fetch_seeded(original: Any, fetcher: Any, indices: Any) -> Any:
    """Seed each item by its index, so that augmentation does not depend on which worker loads it."""
    numpy, dataset = sys.modules.get("numpy.random"), fetcher.dataset
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()

    def seed(index: Any) -> None:
        number = zlib.crc32(repr(index).encode())
        random.seed(number)
        torch.default_generator.manual_seed(number)
        if numpy:
            numpy.seed(number)

    try:
        seed(indices)
        if not fetcher.auto_collation or (hasattr(dataset, "__getitems__") and not isinstance(dataset, Subset)):
            return original(fetcher, indices)
        items = []
        for index in indices:
            seed(index)
            items.append(dataset[index])
        return fetcher.collate_fn(items)
    finally:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])
