"""Which of B's parameters are which of A's, when a rewrite has renamed, transposed, fused or split them.

It needs only their shapes and a few of their values, so it also serves `fastexp.ab`, which never holds the tensors.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

RTOL, ATOL = 0.01, 1e-7  # The rounding of bfloat16.


@dataclass
class Edges:
    """A parameter as a matrix, known by the start of its first column and of its first row."""

    shape: tuple[int, ...]
    edges: list[Any]

    @property
    def size(self) -> tuple[int, int]:
        return (*self.shape, 1, 1)[0], (*self.shape, 1, 1)[1]

    @property
    def sample(self) -> Any:
        return np.concatenate([self.edges[0], self.edges[1][1:]])


class Link(NamedTuple):
    """A's parts, joined along the axis, are B's parts joined. At most one side has several."""

    names: tuple[tuple[str, ...], tuple[str, ...]]
    axis: int = 0
    transposed: bool = False


class _ByFirstValue:
    """An index of one side's unpaired parameters, without which pairing would try each against every other."""

    def __init__(self, parameters: dict[str, Edges]) -> None:
        self.parameters = parameters
        firsts = ((float(x.edges[0][0]), k, name) for k, (name, x) in enumerate(parameters.items()) if x.edges[0].size)
        self._entries = sorted(entry for entry in firsts if not np.isnan(entry[0]))

    def near(self, values: Any) -> list[str]:
        """Return the names, in their own order, of those that may start with the first of these values."""
        if not len(values):
            return []
        margin = 2 * (RTOL * abs(values[0]) + ATOL)
        start = bisect_left(self._entries, values[0] - margin, key=lambda entry: entry[0])
        stop = bisect_right(self._entries, values[0] + margin, key=lambda entry: entry[0])
        entries = sorted(self._entries[start:stop], key=lambda entry: entry[1])
        return [name for _, _, name in entries if name in self.parameters]


class Pairing:
    """Pairs by name and value, then by value, then by name, and last by order and shape."""

    def __init__(self, a: Mapping[str, Edges], b: Mapping[str, Edges]) -> None:
        self.links: list[Link] = []
        self.unpaired = a, b = dict(a), dict(b)
        namesakes = [name for name in a if name in b and a[name].shape == b[name].shape]
        for name in (name for name in namesakes if is_distinct(a[name]) and _holds(a[name], b[name], 0, 0)):
            self._add(Link(((name,), (name,))))
        n_links = len(self.links)
        for link in self._by_value():
            self._add(link)
        # A layer that is added to a Sequential gives its name to another, so that names cannot be trusted.
        moved = [link.names for link in self.links[n_links:] if link.names[0] != link.names[1]]
        if not any(ours[0] in namesakes or theirs[0] in namesakes for ours, theirs in moved):
            for name in (name for name in namesakes if name in a and name in b):
                self._add(Link(((name,), (name,))))
        for link in self._by_sibling():
            self._add(link)
        for link in self._by_constant():
            self._add(link)
        n_links = len(self.links)
        for link in self._by_order():
            self._add(link)
        self.by_order = self.links[n_links:]
        """The links that only their order and shapes speak for."""

    def _add(self, link: Link) -> None:
        self.links.append(link)
        for side, names in zip(self.unpaired, link.names, strict=True):
            for name in names:
                del side[name]

    def _by_value(self) -> Iterator[Link]:
        for side in (0, 1):
            wholes, others = self.unpaired[side], _ByFirstValue(self.unpaired[1 - side])
            for name in [name for name, whole in wholes.items() if is_distinct(whole)]:
                whole = wholes[name]
                tilings = ((_tiling(whole, others, axis), axis, False) for axis in range(1 + (len(whole.shape) == 2)))
                turned = tuple(k for k in others.near(whole.edges[0]) if _is_transpose(whole, others.parameters[k]))[:1]
                for parts, axis, transposed in (*tilings, (turned, 0, True)):
                    if parts:
                        yield Link((parts, (name,)) if side else ((name,), parts), axis, transposed)
                        break

    def _by_sibling(self) -> Iterator[Link]:
        # A bias is laid out as its weight is, which its own zeros would not show.
        for link in [link for link in self.links if not link.axis]:
            ours, theirs = (tuple(name.removesuffix("weight") + "bias" for name in side) for side in link.names)
            a, b = self.unpaired
            if a.keys() >= {*ours} and b.keys() >= {*theirs}:
                shapes = [
                    (sum(x[n].size[0] for n in names), x[names[0]].shape[1:]) for x, names in [(a, ours), (b, theirs)]
                ]
                if shapes[0] == shapes[1]:
                    yield Link((ours, theirs))

    def _by_constant(self) -> Iterator[Link]:
        """Link those that are the only ones left, on each side, with their shape and values."""
        sides, seen = [_ByFirstValue(side) for side in self.unpaired], set[str]()
        for name, own in list(self.unpaired[0].items()):
            if name in seen:
                continue
            ours, theirs = (_equals(own, side) for side in sides)
            seen.update(ours)
            if len(ours) == len(theirs) == 1:
                yield Link(((name,), (theirs[0],)))

    def _by_order(self) -> Iterator[Link]:
        """Link by order."""
        # The first of a kind, such as "bias", on one side is the first on the other, or the first few joined.
        a, b = self.unpaired
        for is_by_kind in (True, False):
            for name in list(a):
                kind = name.replace("_", ".").rpartition(".")[2] if is_by_kind else ""
                link = _first_that_fits(name, kind, a, b) if name in a else None
                if link:
                    yield link


def _first_that_fits(name: str, kind: str, a: dict[str, Edges], b: dict[str, Edges]) -> Link | None:
    def starting_at(first: str, side: dict[str, Edges]) -> Iterator[str]:
        return (other for other in dropwhile(first.__ne__, side) if other.endswith(kind))

    for other in b:
        if not other.endswith(kind) or b[other].shape[1:] != a[name].shape[1:]:
            continue
        if parts := _stacking(b[other], starting_at(name, a), a):
            return Link((parts, (other,)))
        if parts := _stacking(a[name], starting_at(other, b), b):
            return Link(((name,), parts))
    return None


def _equals(own: Edges, side: _ByFirstValue) -> list[str]:
    near = {name: side.parameters[name] for name in side.near(own.edges[0])}
    return [name for name, other in near.items() if other.shape == own.shape and _holds(own, other, 0, 0)]


def _tiling(whole: Edges, index: _ByFirstValue, axis: int) -> tuple[str, ...]:
    """Return the parts whose values, joined along the axis, are the whole's."""
    names, start, parts = list[str](), 0, index.parameters
    while start < whole.size[axis]:
        near = index.near(whole.edges[axis][start:])
        name = next((name for name in near if name not in names and _holds(whole, parts[name], axis, start)), "")
        if not name:
            return ()
        names.append(name)
        start += parts[name].size[axis]
    return tuple(names)


def _holds(whole: Edges, part: Edges, axis: int, start: int) -> bool:
    others = [(*shape[:axis], *shape[axis + 1 :]) for shape in (whole.shape, part.shape)]
    if others[0] != others[1] or start + part.size[axis] > whole.size[axis]:
        return False
    along = whole.edges[axis][start : start + part.size[axis]]
    is_equal = len(along) > 0 and _equal(along, part.edges[axis][: len(along)])
    return is_equal and (start > 0 or _equal(whole.edges[1 - axis], part.edges[1 - axis]))


def _is_transpose(a: Edges, b: Edges) -> bool:
    return len(a.shape) == 2 and a.shape == b.shape[::-1] and all(map(_equal, a.edges, b.edges[::-1]))


def _stacking(whole: Edges, names: Iterator[str], outlines: dict[str, Edges]) -> tuple[str, ...]:
    """Return the first of the names, if their shapes make the whole's when joined along the first axis."""
    parts, n_rows = [], 0
    for name in names:
        parts.append(name)
        n_rows += outlines[name].size[0]
        if outlines[name].shape[1:] != whole.shape[1:] or n_rows > whole.size[0]:
            break
        if n_rows == whole.size[0]:
            return tuple(parts)
    return ()


def is_distinct(weight: Edges) -> bool:
    # Zeros and ones would match any other bias or norm.
    return bool(np.ptp(weight.sample) > 0)


def _equal(a: Any, b: Any) -> bool:
    return bool(abs(a[0] - b[0]) <= RTOL * abs(a[0]) + ATOL and np.allclose(a, b, RTOL, ATOL))
