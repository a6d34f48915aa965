"""The cases that are derived from an example. Each is a recipe, so that it can be made again in smaller sizes."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.exploring import edits
from fastexp.parity.running.calls import Call, map_inputs, named_inputs

PAST_BLOCKS = (17, 33, 65, 129, 257, 1025, 4097)
MAX_GROWTH, SMALL_ENOUGH = 4, 1 << 18
"""A case may have this many times the example's elements, or else this many."""
N_COMBINATIONS = 16
IGNORE_INDEX = -100
FACTORS = (100, -1, 1e-3, -0.1, 1e4, 0.1, 1e-6, -100)
MAX_LABELS = 4096


class Change(NamedTuple):
    words: str
    edit: edits.Edit
    path: str | None = None
    """Of the one input to change. None is all of them."""

    def __str__(self) -> str:
        return self.words.format(self.path or "the inputs")


LAYOUTS = (
    Change("{} transposed in memory", edits.transposed),
    Change("{} as every second element of a larger tensor", edits.every_second),
    Change("{} as a slice of a wider tensor", edits.sliced),
    Change("{} with the second axis last in memory", edits.channels_last),
)
SCALES = tuple(Change(f"{{}} scaled by {factor:g}", edits.scaled(factor)) for factor in FACTORS)
SIGNS = (Change("both signs in {}", edits.with_both_signs),)
DUPLICATES = (
    Change("equal rows in {}", edits.with_equal_rows),
    Change("all rows equal in {}", edits.with_one_row),
    Change("equal values within the rows of {}", edits.with_equal_values),
)
PADDINGS = (
    Change("more padding in {}", edits.padded(None, whole_row=False)),
    Change("a row of padding alone in {}", edits.padded(None, whole_row=True)),
)
IGNORED, NEGATIVE = (Change(f"{fill} in {{}}", edits.padded(fill, whole_row=False)) for fill in (IGNORE_INDEX, -1))


@dataclass(frozen=True)
class Recipe:
    sizes: dict[int, int] = field(default_factory=dict)
    values: tuple[Change, ...] = ()
    layout: Change | None = None

    @property
    def is_scaled(self) -> bool:
        return any(change._replace(path=None) in SCALES for change in self.values)

    def __str__(self) -> str:
        sizes = [f"size {new} in place of {old}" for old, new in self.sizes.items() if new != old]
        changes = [str(change) for change in (*self.values, self.layout) if change and change.words]
        return f"with {' and '.join([*sizes, *changes]) or 'the same inputs'}"


class Example:
    """A call, and the calls that recipes make of it. Dimensions of equal size are taken for one dimension."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tensors = {
            path: x for path, leaf in named_inputs(call).items() if (x := as_plain_tensor(leaf)) is not None
        }
        self._leading = {len(x) for x in self.tensors.values() if x.ndim}
        self.sizes = list(
            dict.fromkeys(n for x in self.tensors.values() for n in x.shape if n > 1 or n in self._leading - {0})
        )

    def make(self, recipe: Recipe) -> Call:
        generator = torch.Generator().manual_seed(0)

        def derive(leaf: Any, path: str) -> Any:
            if type(leaf) is int and leaf > 3:  # Smaller numbers are more often an axis than a size.
                return recipe.sizes.get(leaf, leaf)
            if (tensor := self.tensors.get(path)) is None:
                return leaf
            if recipe.sizes:
                tensor = edits.within_sizes(
                    edits.resized(tensor, recipe.sizes, generator), tensor, recipe.sizes, self.sizes
                )
            for change in (*recipe.values, recipe.layout):
                if change and change.path in (None, path):
                    tensor = change.edit(tensor)
            return tensor.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else tensor.numpy()

        return map_inputs(derive, self.call)

    def recipes(self) -> list[Recipe]:
        """The kinds take turns, so that a lack of time cuts them all alike. The order is always the same."""
        resized = [Recipe(sizes) for sizes in self._other_sizes() if self._fits(sizes)]
        layouts = [Recipe(layout=change) for change in self._each(LAYOUTS)]
        kinds = SIGNS + SCALES, self._by_label() + DUPLICATES, PADDINGS
        scales, ties, paddings = ([Recipe(values=(change,)) for change in self._each(kind)] for kind in kinds)
        scales += [Recipe(values=(change,)) for change in self._as_fractions()]
        recipes = [
            recipe for turn in zip_longest(resized, layouts, scales, ties, paddings) for recipe in turn if recipe
        ]
        chance = random.Random(0)
        for _ in range(N_COMBINATIONS if resized else 0):
            values = chance.choice([*scales, *ties, *paddings, Recipe()]).values
            recipes.append(replace(chance.choice(resized), values=values, layout=chance.choice(LAYOUTS)))
        return recipes

    def smaller(self, recipe: Recipe) -> Iterator[Recipe]:
        """Simpler recipes, the simplest first."""
        if recipe.layout:
            yield replace(recipe, layout=None)
        if recipe.values:
            yield replace(recipe, values=())
        sizes = {size: size for size in self.sizes} | recipe.sizes
        for old in sorted(sizes, key=sizes.__getitem__, reverse=True):
            now = sizes[old]
            edges = (2**power + 1 for power in range(2, now.bit_length()))
            for new in sorted(size for size in {1, 2, 3, now // 2, *edges, now - 1} if 0 < size < now):
                yield replace(recipe, sizes=recipe.sizes | {old: new})

    def _other_sizes(self) -> Iterator[dict[int, int]]:
        yield {size: size - 1 for size in self.sizes if size > 2}
        turns = zip(
            *([size - 1, 1, size + 1, 0, 2, 3, size // 2 + 1, 2 * size + 1] for size in self.sizes), strict=True
        )
        for turn in chain(turns, ([edge] * len(self.sizes) for edge in PAST_BLOCKS)):
            # A batch can be empty. Features and classes cannot.
            yield from ({old: new} for old, new in zip(self.sizes, turn, strict=True) if new or old in self._leading)
        yield dict.fromkeys(self.sizes, 1)

    def _fits(self, sizes: dict[int, int]) -> bool:
        before = sum(x.numel() for x in self.tensors.values())
        after = sum(math.prod(sizes.get(size, size) for size in x.shape) for x in self.tensors.values())
        return after <= max(MAX_GROWTH * before, SMALL_ENOUGH)

    def _as_fractions(self) -> list[Change]:
        """An example that was typed as whole numbers looks like labels. If it is the only input, it is data."""
        if len(self.tensors) != 1 or not all(
            x.is_floating_point() and not edits.is_data(x) for x in self.tensors.values()
        ):
            return []
        return [Change(f"{{}} scaled by {factor:g}", partial(torch.mul, other=factor)) for factor in (0.1, -0.1, -1)]

    def _by_label(self) -> tuple[Change, ...]:
        """For each argument that could be the labels of a batch: a vector or a list of integers, with repeats."""
        arguments = (*self.call.args, *self.call.kwargs.values())
        vectors = [x for x in arguments if isinstance(x, list) and {*map(type, x)} in ({int}, {str})]
        vectors += [x.tolist() for x in self.tensors.values() if x.ndim == 1 and edits.is_integer(x)]
        labels = [x for x in vectors if len(set(x)) < len(x) <= MAX_LABELS and len(x) in self._leading]
        return tuple(Change("equal rows within each label in {}", edits.with_rows_by_label(x)) for x in labels)

    def _each(self, changes: tuple[Change, ...]) -> list[Change]:
        """On all inputs at once, and then on each alone."""
        return [*changes, *(change._replace(path=path) for path in self.tensors for change in changes)]


def as_plain_tensor(leaf: Any) -> Tensor | None:
    if type(leaf) is np.ndarray and leaf.dtype.char in "?Bbhilqefd" and leaf.dtype.isnative:
        return torch.from_numpy(leaf.copy())
    is_plain = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return leaf.detach() if is_plain else None
