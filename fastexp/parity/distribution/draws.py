"""Calling one side again and again, and turning each output into a few arrays of numbers."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.parity.difference import Difference
from fastexp.parity.running import generators
from fastexp.parity.running.calls import Call, fresh_copy, map_inputs, named_inputs
from fastexp.parity.running.sides import reachable
from fastexp.parity.running.state import GENERATORS, Snapshot
from fastexp.parity.running.traces import contents
from fastexp.parity.tolerance import EXACT
from fastexp.parity.values import as_tensor, comparable, find_difference

Array = NDArray[Any]
Draw = dict[str, Array]
"""By path. The items of a list are stacked where they are alike, as the batches of an epoch are."""

ABSENT = -1e300
"""Pads an array that is smaller than others."""


class Drawer:
    """Draws from one side, with a stream of random numbers that is independent of the other side's."""

    def __init__(
        self, function: Callable[..., Any], call: Call, select: Callable[[Any], Any] | None, seed: Sequence[int]
    ) -> None:
        self._function, self._given, self._select = function, call, select
        self._seeds = np.random.default_rng(seed)
        self._own_generators = list(reachable([function, *named_inputs(call).values()], GENERATORS))
        self._inputs = self._copy()
        self.mutation: Difference | None = None
        """How a call was seen to change its inputs. From then on, each call gets a copy."""
        self.example: Any = None

    def draw(self, n: int) -> list[Draw]:
        with self._seeded():
            draws = [self._draw() for _ in range(n)]
        if not self.mutation:
            self.mutation = find_difference("input", contents(self._given), contents(self._inputs), EXACT, "before")
            if self.mutation:
                return self.draw(n)
        return draws

    def _draw(self) -> Draw:
        call = self._copy() if self.mutation else self._inputs
        output = self._function(*call.args, **call.kwargs)
        if output is None and self.mutation:  # As from a shuffle in place.
            output = contents(call)
        output = self._select(output) if self._select else output
        self.example = output if isinstance(output, Tensor | np.ndarray | int | float) else comparable(output)
        return _arrays(self.example, "output")

    def _copy(self) -> Call:
        """A generator among the inputs is not copied, or each call would draw the same numbers."""
        given = named_inputs(self._given)
        return map_inputs(lambda x, path: given[path] if isinstance(x, GENERATORS) else x, fresh_copy(self._given))

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """The sides' own generators are seeded too: from one seed, their draws could be correlated."""
        own = Snapshot(self._own_generators, {})
        with generators.forked():
            torch.manual_seed(self._seed())
            np.random.seed(self._seed())
            random.seed(self._seed())
            for generator in self._own_generators:
                _reseed(generator, self._seed())
            try:
                yield
            finally:
                own.restore()

    def _seed(self) -> int:
        return int(self._seeds.integers(2**32))


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _arrays(value: Any, path: str) -> Draw:
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.array(value)
        if array.dtype.kind in "biuf":
            return {path: array}
        if array.dtype.kind != "c":
            return _arrays(array.tolist() if array.ndim else str(array), path)
    if (
        type(value) is Tensor
        and value.dtype in (torch.int64, torch.float32, torch.bool)
        and value.layout == torch.strided
    ):
        return {path: value.numpy(force=True).copy()}
    if (tensor := as_tensor(value)) is not None:
        return {path: (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True).copy()}
    if isinstance(value, str | bytes):
        return {
            f"the code points of {path}": np.array(list(value if isinstance(value, bytes) else map(ord, value)), int)
        }
    if isinstance(value, Mapping) or is_dataclass(value):
        named = value if isinstance(value, Mapping) else comparable(vars(value))
        return {key: array for name, x in named.items() for key, array in _arrays(x, f"{path}[{name!r}]").items()}
    if isinstance(value, list | Set):
        return _items(sorted(value, key=repr) if isinstance(value, Set) else value, path)
    if hasattr(value, "__array_interface__"):  # Such as a PIL image.
        return _arrays(np.asarray(value), path)
    return {} if value is None else _arrays(str(value), path)


def _items(items: list[Any], path: str) -> Draw:
    parts = [_arrays(item, f"{path}[:]") for item in items]
    forms = {tuple((key, array.ndim) for key, array in part.items()) for part in parts}
    kinds = {(key, array.dtype.kind == "f") for part in parts for key, array in part.items() if array.size}
    if len(forms) != 1 or len(kinds) > len(parts[0]):
        return {key: array for k, item in enumerate(items) for key, array in _arrays(item, f"{path}[{k}]").items()}
    names = {key: key.removesuffix("[:]") if key.endswith(f"{path}[:]") else key for key in parts[0]}
    return {name: stacked([part[key] for part in parts]) for key, name in names.items()}


def largest_shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    shapes = {array.shape for array in arrays}
    ndim = max(map(len, shapes))
    return tuple(map(max, zip(*(shape for shape in shapes if len(shape) == ndim), strict=True)))


def stacked(arrays: Sequence[Array], shape: tuple[int, ...] | None = None) -> Array:
    """Each array is padded or cut to the shape, which by default holds them all."""
    shape = largest_shape(arrays) if shape is None else shape
    if all(array.shape == shape for array in arrays):
        return np.array(arrays)
    result = np.full((len(arrays), *shape), ABSENT)
    for k, array in enumerate(arrays):
        if array.ndim == len(shape):
            corner = tuple(map(slice, map(min, array.shape, shape)))
            result[k][corner] = array[corner]
        else:
            row = result.reshape(len(arrays), -1)[k]
            row[: array.size] = array.ravel()[: len(row)]
    return result
