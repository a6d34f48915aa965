"""Trying the derived cases within a time, and shrinking the first that fails."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor
from xxhash import xxh3_64_intdigest

from fastexp.parity.difference import Difference
from fastexp.parity.exploring import edits
from fastexp.parity.exploring.recipes import IGNORED, NEGATIVE, Change, Example, Recipe, as_plain_tensor
from fastexp.parity.running.calls import Call, named_inputs
from fastexp.parity.values import as_bytes
from fastexp.support.errors import listing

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

    def __str__(self) -> str:
        fixed = f", and every other size for {listing([*map(str, self.fixed_sizes)])}" if self.fixed_sizes else ""
        sentence = (
            f"Exploring derived {self.n_compared} of the cases. The reference refused {self.n_rejected} more{fixed}."
        )
        if self.n_unreached:
            sentence += f" Time ran out before another {self.n_unreached}."
        if self.inaccurate:
            sentence += f" They agree only in float64 {self.inaccurate}."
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
    """

    def __init__(
        self,
        call: Call,
        accepts: Callable[[Call], bool],
        compare: Callable[[Call], Difference | None],
        only_round: Callable[[Call], bool],
    ) -> None:
        self._example, self._accepts, self._compare, self._only_round = Example(call), accepts, compare, only_round
        self._found = Exploration()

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
        """At an extreme scale a gradient may be all rounding error, as that of a saturated softmax is."""
        difference = self._compare(call)
        if difference and difference.kind == "value" and recipe.is_scaled and self._only_round(call):
            self._found.inaccurate = self._found.inaccurate or recipe
            return None
        return difference

    def _with_ignore_index(self) -> list[Recipe]:
        """-100 is padding where the reference takes it but refuses -1. Elsewhere it would count from the end."""
        integers = [path for path, tensor in self._example.tensors.items() if edits.is_integer(tensor)]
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
        shorter = replace(failure.recipe, values=(*failure.recipe.values, Change("", edits.rounded(2))))
        failure = failing(shorter) or failure
        if cause.sizes or changes:  # The sizes that shrinking chose are not what made it fail.
            return failure._replace(recipe=replace(failure.recipe, sizes=cause.sizes))
        return failure


def shapes_of(call: Call) -> str:
    tensors = (as_plain_tensor(leaf) for leaf in named_inputs(call).values())
    return listing([str(tuple(tensor.shape)) for tensor in tensors if tensor is not None])


def _identity(call: Call) -> Hashable:
    """Many recipes change nothing, or give what another gave."""

    def of_leaf(leaf: object) -> Hashable:
        if (tensor := as_plain_tensor(leaf)) is None:
            return leaf if type(leaf) is int else None
        strides = leaf.stride() if isinstance(leaf, Tensor) else getattr(leaf, "strides", ())
        return tuple(tensor.shape), tuple(strides), xxh3_64_intdigest(as_bytes(tensor))

    return tuple(map(of_leaf, named_inputs(call).values()))
