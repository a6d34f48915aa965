"""`explore=True`: other inputs from one example, the smallest that fails, and a test that shows it."""

import math
import random
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from fastexp.parity.arithmetic import FILLS_FROM, is_label
from fastexp.parity.sides import Call, map_inputs, named_inputs, needs_gradient
from fastexp.parity.values import Difference, as_bytes, span
from fastexp.support.errors import listing

# Editing one tensor: its sizes, its values or its memory layout. An edit keeps what code is likely to rely on.

Edit = Callable[[Tensor], Tensor]
Sizes = Mapping[int, int]
"""The new size of each old one."""

NORMALISERS: tuple[Edit, ...] = (
    lambda x: x / x.sum(-1, keepdim=True),
    lambda x: x / x.norm(dim=-1, keepdim=True),
    lambda x: x.log_softmax(-1),
)
"""Rows may be probabilities, unit vectors or log-probabilities."""


def is_data(tensor: Tensor) -> bool:
    """Return whether it holds floats that may take any value, unlike labels and masks."""
    return tensor.is_floating_point() and bool(tensor.numel()) and not is_label(tensor)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def normaliser(tensor: Tensor) -> Edit | None:
    """Return the normalisation that leaves the tensor as it is, if any does."""
    if not is_data(tensor) or not tensor.ndim or tensor.shape[-1] < 2:
        return None
    wide, tolerance = tensor.cpu().double(), max(4 * torch.finfo(tensor.dtype).eps, 1e-5)
    return next((edit for edit in NORMALISERS if torch.allclose(edit(wide), wide, tolerance, tolerance)), None)


def resized(tensor: Tensor, sizes: Sizes, generator: torch.Generator) -> Tensor:
    """Return the tensor cut off or stretched, which keeps order and leaves padding at the end."""
    normalise, mixes = normaliser(tensor), is_data(tensor)
    for axis, old in enumerate(tensor.shape):
        new = sizes.get(old, old)
        if new < old:
            tensor = tensor.narrow(axis, 0, new)
        elif new > old and (old > 1 or axis == 0):  # Other axes of size 1 are there to broadcast.
            places = torch.arange(new, device=tensor.device) * old // new
            tensor = tensor.index_select(axis, places)
            tensor = _without_repeats(tensor, axis, places, generator) if mixes else tensor
    return (normalise(tensor) if normalise else tensor).contiguous()


def _without_repeats(tensor: Tensor, axis: int, places: Tensor, generator: torch.Generator) -> Tensor:
    """Move each repeated slice towards other values of the tensor, since ties are a case of their own."""
    flat = tensor.flatten()
    others = flat[torch.randperm(len(flat), generator=generator)].view(tensor.shape)
    mixed = tensor.lerp(others, torch.rand(tensor.shape, generator=generator).to(tensor))
    is_repeat = (places.diff(prepend=places.new_tensor([-1])) == 0).view(-1, *[1] * (tensor.ndim - axis - 1))
    return mixed.where(is_repeat & (tensor.abs() < FILLS_FROM) & (others.abs() < FILLS_FROM), tensor)


def within_sizes(tensor: Tensor, original: Tensor, sizes: Sizes, all_sizes: list[int]) -> Tensor:
    """Keep lengths and ids valid for the size that bounds them most closely. Negative values are padding."""
    if not is_integer(tensor) or not tensor.numel() or (highest := int(original.max())) < 2:
        return tensor
    if highest in sizes:  # Lengths or offsets, of which the largest is the size.
        return ((tensor.long() * sizes[highest] + highest - 1) // highest).to(tensor.dtype).where(tensor >= 0, tensor)
    bound = min((size for size in all_sizes if size > highest), default=0)
    if not 0 < sizes.get(bound, bound) <= highest:
        return tensor
    lowest = min(int(original[original >= 0].min()), 1, sizes[bound] - 1)
    return tensor.where(tensor < sizes[bound], lowest + tensor % (sizes[bound] - lowest))


def scaled(factor: float) -> Edit:
    def scale(tensor: Tensor) -> Tensor:
        if not is_data(tensor) or normaliser(tensor):
            return tensor
        return (tensor * factor).where(tensor.abs() < FILLS_FROM, tensor)

    return scale


def with_equal_rows(tensor: Tensor) -> Tensor:
    if not tensor.ndim or len(tensor) < 2 or _is_ascending(tensor):
        return tensor
    return tensor[torch.arange(len(tensor)) // 2 * 2]


def with_one_row(tensor: Tensor) -> Tensor:
    return tensor[torch.zeros(len(tensor), dtype=torch.long)] if tensor.ndim and is_data(tensor) else tensor


def with_rows_by_label(labels: list[int]) -> Edit:
    firsts = torch.tensor([labels.index(label) for label in labels])
    return lambda tensor: tensor[firsts] if tensor.shape[:1] == firsts.shape and is_data(tensor) else tensor


def with_both_signs(tensor: Tensor) -> Tensor:
    """Change the sign of every second element."""
    if not is_data(tensor) or normaliser(tensor):
        return tensor
    is_even = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 2 == 0
    return tensor.where(is_even | (tensor.abs() >= FILLS_FROM), -tensor)


def with_equal_values(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2 or tensor.dtype == torch.bool or _is_ascending(tensor):
        return tensor
    normalise, paired = normaliser(tensor), tensor[..., torch.arange(tensor.shape[-1]) // 2 * 2]
    return normalise(paired) if normalise else paired


def padded(fill: float | None, *, whole_row: bool) -> Edit:
    """Pad the end of the first row, or all of it. None is the tensor's own padding, or else zero."""

    def pad(tensor: Tensor) -> Tensor:
        if not tensor.ndim or not tensor.numel() or normaliser(tensor) or _is_ascending(tensor):
            return tensor
        if fill is not None and not (is_integer(tensor) and tensor.dtype.is_signed):
            return tensor
        result = tensor.clone()
        row = result[0] if tensor.ndim > 1 else result
        row[0 if whole_row and tensor.ndim > 1 else -(-len(row) // 2) :] = _padding_of(tensor) if fill is None else fill
        return result

    return pad


def _padding_of(tensor: Tensor) -> float:
    """Return a value that ends rows more often than it starts them, and does so in runs."""
    if is_integer(tensor) and tensor.min() < 0:
        return tensor.min().item()
    if is_data(tensor) or tensor.ndim != 2 or tensor.shape[1] < 2 or tensor.is_complex():
        return 0
    ends = tensor[:, -1][(tensor[:, -1] == tensor[:, -2]) & (tensor[:, -1] != tensor[:, 0])]
    return ends[0].item() if len(ends) else 0


def _is_ascending(tensor: Tensor) -> bool:
    """Return whether it could hold offsets and positions, whose order a kernel may rely on."""
    return is_integer(tensor) and tensor.shape[-1] > 2 and bool((tensor[..., 1:] > tensor[..., :-1]).all())


def transposed(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def every_second(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, _other_values(tensor)], -1)[..., 0] if tensor.ndim else tensor


def sliced(tensor: Tensor) -> Tensor:
    """Return a view of rows that are one element longer, so that it is not aligned either."""
    return torch.cat([_other_values(tensor)[..., :1], tensor], -1)[..., 1:] if tensor.ndim else tensor


def _other_values(tensor: Tensor) -> Tensor:
    """Return values for the gaps of a view."""
    # They are valid too, so that code which reads them is wrong, but does not crash.
    return tensor.flatten().flip(0).view(tensor.shape)


def rounded(digits: int) -> Edit:
    """Round to so many digits of the tensor's typical size, for a test that people read."""

    def round_off(tensor: Tensor) -> Tensor:
        if not is_data(tensor) or normaliser(tensor) or not 0 < (size := float(tensor.abs().median())) < math.inf:
            return tensor
        return tensor.cpu().double().round(decimals=digits - 1 - math.floor(math.log10(size))).to(tensor)

    return round_off


# The cases that are derived from an example. Each is a recipe, so that it can be made again in smaller sizes.

PAST_BLOCKS = (17, 33, 65, 129, 257, 1025, 4097)
MAX_GROWTH, SMALL_ENOUGH = 4, 1 << 18
"""A case may have this many times the example's elements, or else this many."""
N_COMBINATIONS = 16
IGNORE_INDEX = -100
FACTORS = (100, -1, 1e-3, -0.1, 1e4, 0.1, 1e-6, -100)
MAX_LABELS = 4096


class Change(NamedTuple):
    words: str
    edit: Edit
    path: str | None = None
    """Of the one input to change. None is all of them."""

    def __str__(self) -> str:
        return self.words.format(self.path or "the inputs")


LAYOUTS = (
    Change("{} transposed in memory", transposed),
    Change("{} as every second element of a larger tensor", every_second),
    Change("{} as a slice of a wider tensor", sliced),
    Change("{} with the second axis last in memory", channels_last),
)
SCALES = tuple(Change(f"{{}} scaled by {factor:g}", scaled(factor)) for factor in FACTORS)
SIGNS = (Change("both signs in {}", with_both_signs),)
DUPLICATES = (
    Change("equal rows in {}", with_equal_rows),
    Change("all rows equal in {}", with_one_row),
    Change("equal values within the rows of {}", with_equal_values),
)
PADDINGS = (
    Change("more padding in {}", padded(None, whole_row=False)),
    Change("a row of padding alone in {}", padded(None, whole_row=True)),
)
IGNORED, NEGATIVE = (Change(f"{fill} in {{}}", padded(fill, whole_row=False)) for fill in (IGNORE_INDEX, -1))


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
                tensor = within_sizes(resized(tensor, recipe.sizes, generator), tensor, recipe.sizes, self.sizes)
            for change in (*recipe.values, recipe.layout):
                if change and change.path in (None, path):
                    tensor = change.edit(tensor)
            return tensor.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else tensor.numpy()

        return map_inputs(derive, self.call)

    def recipes(self) -> list[Recipe]:
        """Return the recipes with the kinds in turns, so that a lack of time cuts all alike."""
        # The order is always the same.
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
        """Yield simpler recipes, the simplest first."""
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
        """Return changes to fractions for a lone input of whole numbers, which looks like labels but is data."""
        if len(self.tensors) != 1 or not all(x.is_floating_point() and not is_data(x) for x in self.tensors.values()):
            return []
        return [Change(f"{{}} scaled by {factor:g}", partial(torch.mul, other=factor)) for factor in (0.1, -0.1, -1)]

    def _by_label(self) -> tuple[Change, ...]:
        """Return a change for each argument that could be a batch's labels: a vector or list of repeated integers."""
        arguments = (*self.call.args, *self.call.kwargs.values())
        vectors = [x for x in arguments if isinstance(x, list) and {*map(type, x)} in ({int}, {str})]
        vectors += [x.tolist() for x in self.tensors.values() if x.ndim == 1 and is_integer(x)]
        labels = [x for x in vectors if len(set(x)) < len(x) <= MAX_LABELS and len(x) in self._leading]
        return tuple(Change("equal rows within each label in {}", with_rows_by_label(x)) for x in labels)

    def _each(self, changes: tuple[Change, ...]) -> list[Change]:
        """Return the change on all inputs at once, and then on each alone."""
        return [*changes, *(change._replace(path=path) for path in self.tensors for change in changes)]


def as_plain_tensor(leaf: Any) -> Tensor | None:
    if type(leaf) is np.ndarray and leaf.dtype.char in "?Bbhilqefd" and leaf.dtype.isnative:
        return torch.from_numpy(leaf.copy())
    is_plain = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return leaf.detach() if is_plain else None


# Trying the derived cases within a time, and shrinking the first that fails.

MIN_SHRINK_S = 5.0
MAX_LARGE_CASE_S = 10.0
"""This bounds a large case's memory too, since it takes time to fill."""


class Failure(NamedTuple):
    recipe: Recipe
    call: Call
    difference: Difference


@dataclass
class Exploration:
    failure: Failure | None = None
    n_compared: int = 0
    n_rejected: int = 0
    n_unreached: int = 0
    fixed_sizes: list[int] = field(default_factory=list)
    """Those for which the reference accepted no other."""
    inaccurate: Recipe | None = None
    """The first scaled case that differed by rounding alone, but by more than usual."""
    lacks_ignore_index: bool = False

    def __str__(self) -> str:
        fixed = f", and every other size for {listing([*map(str, self.fixed_sizes)])}" if self.fixed_sizes else ""
        sentence = (
            f"Exploring derived {self.n_compared} of the cases. The reference refused {self.n_rejected} more{fixed}."
        )
        if self.n_unreached:
            sentence += f" Time ran out before another {self.n_unreached}."
        if self.inaccurate:
            sentence += f" They agree only in float64 {self.inaccurate}."
        if self.lacks_ignore_index:
            sentence += " No id was set to -100, since a kernel on the GPU could read out of bounds. Add such a case."
        return sentence


class _Forecast:
    """How long a much larger case could take, if the code is cubic, from the largest that has run."""

    def __init__(self) -> None:
        self._largest: dict[int, tuple[int, float]] = {}

    def record(self, recipe: Recipe, seconds: float) -> None:
        for old, new in recipe.sizes.items():
            self._largest[old] = max(self._largest.get(old, (old, 0.0)), (new, seconds))

    def seconds(self, recipe: Recipe) -> float:
        grown = [(new, *self._largest.get(old, (old, 0.0))) for old, new in recipe.sizes.items() if new > 2 * old + 1]
        return max((seconds * max(new / size, 1) ** 3 for new, size, seconds in grown), default=0.0)


class Search:
    """A search near one example call.

    Args:
        accepts: Whether the reference gives a proper result for a call. The candidate sees no other.
        compare: How the sides differ on a call, if they do.
        only_round: Whether the gaps between the sides on a call are all rounding error.
        tries_new_ids: Whether -100 may be tried, though the example lacks it.
    """

    def __init__(
        self,
        call: Call,
        accepts: Callable[[Call], bool],
        compare: Callable[[Call], Difference | None],
        only_round: Callable[[Call], bool],
        *,
        tries_new_ids: bool,
    ) -> None:
        self._example, self._accepts, self._compare, self._only_round = Example(call), accepts, compare, only_round
        self._found, self._tries_new_ids = Exploration(), tries_new_ids

    def run(self, budget_s: float) -> Exploration:
        found, deadline, forecast = self._found, time.monotonic() + budget_s, _Forecast()
        recipes = self._example.recipes()
        recipes[1:1] = self._with_ignore_index()
        seen, accepted, rejected = {_identity(self._example.call)}, set[int](), set[int]()
        for recipe in recipes:
            began = time.monotonic()
            if forecast.seconds(recipe) > min(deadline - began, MAX_LARGE_CASE_S):
                found.n_unreached += 1
                continue
            if (identity := _identity(call := self._example.make(recipe))) in seen:
                continue
            seen.add(identity)
            if not self._accepts(call):
                found.n_rejected += 1
                rejected.update(recipe.sizes)
                continue
            found.n_compared += 1
            accepted.update(recipe.sizes)
            if difference := self._difference(recipe, call):
                found.failure = self._shrink(Failure(recipe, call, difference), max(budget_s, MIN_SHRINK_S))
                break
            forecast.record(recipe, time.monotonic() - began)
        found.fixed_sizes = sorted(rejected - accepted - {1})
        return found

    def _difference(self, recipe: Recipe, call: Call) -> Difference | None:
        # At an extreme scale a gradient may be all rounding error, as that of a saturated softmax is.
        difference = self._compare(call)
        if difference and difference.kind == "value" and recipe.is_scaled and self._only_round(call):
            self._found.inaccurate = self._found.inaccurate or recipe
            return None
        return difference

    def _with_ignore_index(self) -> list[Recipe]:
        """-100 is padding where the reference takes it but refuses -1. Elsewhere it would count from the end."""
        integers = [path for path, tensor in self._example.tensors.items() if is_integer(tensor)]
        if not self._tries_new_ids:
            self._found.lacks_ignore_index = any(self._example.tensors[path].ge(0).all() for path in integers)
            return []
        pairs = [[Recipe(values=(change._replace(path=path),)) for change in (IGNORED, NEGATIVE)] for path in integers]
        return [ignored for ignored, negative in pairs if not self._accepts(self._example.make(negative))]

    def _shrink(self, failure: Failure, budget_s: float) -> Failure:
        """Take the first simpler case that fails in the same way, until there is none."""
        deadline, kind = time.monotonic() + budget_s, failure.difference.kind

        def failing(recipe: Recipe) -> Failure | None:
            if time.monotonic() > deadline or not self._accepts(call := self._example.make(recipe)):
                return None
            difference = self._difference(recipe, call)
            return Failure(recipe, call, difference) if difference and difference.kind == kind else None

        cause = failure.recipe
        while smaller := next(filter(None, map(failing, self._example.smaller(failure.recipe))), None):
            failure = smaller
        changes = failure.recipe.values or failure.recipe.layout
        shorter = replace(failure.recipe, values=(*failure.recipe.values, Change("", rounded(2))))
        failure = failing(shorter) or failure
        if cause.sizes or changes:  # The sizes that shrinking chose are not what made it fail.
            return failure._replace(recipe=replace(failure.recipe, sizes=cause.sizes))
        return failure


def could_leave_range(example: Call, derived: Call) -> bool:
    """Return whether a size that may bound some ids has shrunk to where they could exceed it."""
    before, after = (Example(call).tensors for call in (example, derived))
    sizes = {pair for path, x in before.items() for pair in zip(x.shape, after[path].shape, strict=True)}
    ids = [
        (int(x.max()), int(after[path].max())) for path, x in before.items() if is_integer(x) and after[path].numel()
    ]
    return any(was < old and new <= now and new < old for was, now in ids for old, new in sizes)


def shapes_of(call: Call) -> str:
    tensors = (as_plain_tensor(leaf) for leaf in named_inputs(call).values())
    return listing([str(tuple(tensor.shape)) for tensor in tensors if tensor is not None])


def _identity(call: Call) -> Hashable:
    """Return a key that is equal for equal calls. Many recipes change nothing, or give what another gave."""

    def of_leaf(leaf: object) -> Hashable:
        if (tensor := as_plain_tensor(leaf)) is None:
            return leaf if type(leaf) is int else None
        strides = leaf.stride() if isinstance(leaf, Tensor) else getattr(leaf, "strides", ())
        return tuple(tensor.shape), tuple(strides), xxh3_64_intdigest(as_bytes(tensor))

    return tuple(map(of_leaf, named_inputs(call).values()))


# The source of a test that repeats one call of `check_pair`, with the inputs' exact values and strides.


class _Code:
    """Prints as itself inside the repr of a tuple, a list or a dict."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def source_of_test(functions: Mapping[str, Any], call: Call, options: Mapping[str, Any], *, gradients: bool) -> str:
    """Write the test as a module for pytest.

    Args:
        functions: "reference", "candidate", and perhaps "select". They are imported if they have a name to import.
        options: The other keyword arguments of `check_pair`.
    """
    imports, names, body = ["import torch", "from fastexp import Call, check_pair"], dict[str, str](), list[str]()
    for role, function in functions.items():
        name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
        is_named = getattr(sys.modules.get(module), name, None) is function and name not in names.values()
        names[role] = name if is_named else role
        if is_named and module != "__main__":
            imports.append(f"from {module} import {name}")
        else:
            body.append(f"# Define {names[role]} as in your check.")

    def assign(leaf: Any, _: str) -> Any:
        if as_plain_tensor(leaf) is None:
            return leaf
        name = f"x{sum(line.startswith('x') for line in body)}"
        body.append(f"{name} = {_literal(leaf)}")
        return _Code(name)

    arguments = [names["reference"], names["candidate"], repr(map_inputs(assign, call))]
    arguments += [f"select={names['select']}"] if "select" in names else []
    arguments += [f"{key}={value!r}" for key, value in options.items()]
    check = f"assert check_pair({', '.join(arguments)}, time_s=0)"
    body += [check] if gradients else ["with torch.no_grad():", f"    {check}"]
    if any(re.search(r"\b(inf|nan)\b", line) for line in body):
        imports.insert(0, "from math import inf, nan")
    return "\n".join([*imports, "", "", "def test_the_case_that_exploring_found():", *(f"    {line}" for line in body)])


def _literal(leaf: Any) -> str:
    tensor = (
        leaf.detach() if isinstance(leaf, Tensor) else torch.from_numpy(leaf if leaf.flags.writeable else leaf.copy())
    )
    options = f"dtype={tensor.dtype}" + ("" if tensor.is_cpu else f", device={str(tensor.device)!r}")
    offset = int(tensor.storage_offset()) if tensor.untyped_storage().nbytes() <= 4 * tensor.nbytes else 0
    if not tensor.numel():
        text = f"torch.zeros({tuple(tensor.shape)}, {options})"
    elif tensor.is_contiguous() and not offset:
        text = f"torch.tensor({_numbers(tensor)}, {options})"
    else:  # With what lies between its elements, which wrong code reads.
        memory = _numbers(tensor.as_strided((offset + span(tensor),), (1,), tensor.storage_offset() - offset))
        text = f"torch.tensor({memory}, {options}).as_strided({tuple(tensor.shape)}, {tensor.stride()}, {offset})"
    if not isinstance(leaf, Tensor):
        return f"{text}.numpy()"
    return f"{text}.requires_grad_()" if needs_gradient(leaf) else text


def _numbers(tensor: Tensor) -> Any:
    """Return the values as nested lists. A float32 gets the fewest digits that give it back."""
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor.tolist()
    return tensor.float().cpu().numpy().astype(str).astype(np.float64).tolist()
