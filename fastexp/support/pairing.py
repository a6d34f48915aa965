"""Which of B's parameters are which of A's, when a rewrite has renamed, transposed, fused or split them.

It needs only their shapes and a few of their values, so it also serves `fastexp.ab`, which never holds the tensors.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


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
            wholes, others = self.unpaired[side], self.unpaired[1 - side]
            for name in [name for name, whole in wholes.items() if is_distinct(whole)]:
                whole = wholes[name]
                tilings = ((_tiling(whole, others, axis), axis, False) for axis in range(1 + (len(whole.shape) == 2)))
                turned = tuple(k for k, other in others.items() if _is_transpose(whole, other))[:1]
                for parts, axis, transposed in (*tilings, (turned, 0, True)):
                    if parts:
                        yield Link((parts, (name,)) if side else ((name,), parts), axis, transposed)
                        break

    def _by_sibling(self) -> Iterator[Link]:
        """A bias is laid out as its weight is, which its own zeros would not show."""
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
        """Those that are the only ones left, on each side, with their shape and values."""
        for name, own in list(self.unpaired[0].items()):
            alike = [
                [k for k, x in side.items() if x.shape == own.shape and _holds(own, x, 0, 0)] for side in self.unpaired
            ]
            if len(alike[0]) == len(alike[1]) == 1:
                yield Link(((name,), (alike[1][0],)))

    def _by_order(self) -> Iterator[Link]:
        """The first of a kind, such as "bias", on one side is the first on the other, or the first few joined."""
        a, b = self.unpaired
        for is_by_kind, name in ((is_by_kind, name) for is_by_kind in (True, False) for name in list(a) if name in a):
            kind = name.replace("_", ".").rpartition(".")[2] if is_by_kind else ""
            ours, theirs = ([other for other in side if other.endswith(kind)] for side in (a, b))
            ours = ours[ours.index(name) :]
            for k, other in enumerate(theirs):
                if parts := _stacking(b[other], ours, a):
                    yield Link((parts, (other,)))
                    break
                if parts := _stacking(a[name], theirs[k:], b):
                    yield Link(((name,), parts))
                    break


def _tiling(whole: Edges, parts: dict[str, Edges], axis: int) -> tuple[str, ...]:
    """The parts whose values, joined along the axis, are the whole's."""
    names, start = list[str](), 0
    while start < whole.size[axis]:
        name = next(
            (name for name, part in parts.items() if name not in names and _holds(whole, part, axis, start)), ""
        )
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


def _stacking(whole: Edges, names: list[str], outlines: dict[str, Edges]) -> tuple[str, ...]:
    """The first of the names, if their shapes make the whole's when joined along the first axis."""
    n_rows = 0
    for k, name in enumerate(names):
        if outlines[name].shape[1:] != whole.shape[1:]:
            break
        if (n_rows := n_rows + outlines[name].size[0]) == whole.size[0]:
            return tuple(names[: k + 1])
    return ()


def is_distinct(weight: Edges) -> bool:
    """Zeros and ones would match any other bias or norm."""
    return bool(np.ptp(weight.sample) > 0)


def _equal(a: Any, b: Any) -> bool:
    """Within the rounding of bfloat16."""
    return bool(abs(a[0] - b[0]) <= 0.01 * abs(a[0]) + 1e-7 and np.allclose(a, b, 0.01, 1e-7))
