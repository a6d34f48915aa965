"""Which of B's parameters are which of A's, when a rewrite has renamed, transposed, fused or split them."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastexp.ab.recorder.messages import Tensors

Side = Literal[0, 1]
"""A, or B."""


class Link(NamedTuple):
    """A's parts, joined along the axis, are B's parts joined. At most one side has several."""

    names: tuple[tuple[str, ...], tuple[str, ...]]
    axis: int = 0
    transposed: bool = False

    def __str__(self) -> str:
        return " + ".join(self.names[0])


class Layout:
    def __init__(self) -> None:
        self.links: list[Link] = []
        self.unpaired: tuple[Tensors, Tensors] = {}, {}
        """With their first values."""
        self.is_by_name = True
        self.guessed: list[Link] = []
        """Those that only their order and shapes speak for."""
        self._shapes: tuple[dict[str, torch.Size], dict[str, torch.Size]] = {}, {}

    def meet(self, side: Side, weights: Tensors) -> list[tuple[Link, Tensor, Tensor]]:
        """Pair a side's new parameters where possible. Returns the new links, with A's and B's first values."""
        new = {name: weight for name, weight in weights.items() if name not in self._shapes[side]}
        self._shapes[side].update({name: weight.shape for name, weight in new.items()})
        self.unpaired[side].update(new)
        first, n_links = (dict(self.unpaired[0]), dict(self.unpaired[1])), len(self.links)
        if all(self.unpaired):
            self._pair()
        return [(link, self.join(link, 0, first[0]), self.join(link, 1, first[1])) for link in self.links[n_links:]]

    def joined(self, side: Side, tensors: Tensors) -> Tensors:
        """By link, in A's layout. A part that is missing counts as zeros."""
        return {str(link): self.join(link, side, tensors) for link in self.touching(side, tensors)}

    def join(self, link: Link, side: Side, tensors: Tensors) -> Tensor:
        names, shapes = link.names[side], self._shapes[side]
        parts = [tensors[name] if name in tensors else torch.zeros(shapes[name]) for name in names]
        whole = torch.cat(parts, link.axis) if len(parts) > 1 else parts[0]
        return whole.T if side and link.transposed else whole

    def for_b(self, tensors: Tensors, links: list[Link]) -> Tensors:
        """A's tensors of those links, under B's names and in its shapes."""
        found: Tensors = {}
        for link in links:
            whole, names = self.join(link, 0, tensors), link.names[1]
            if len(names) == 1:
                found[names[0]] = whole.T if link.transposed else whole
            else:
                parts = whole.split([self._shapes[1][name][link.axis] for name in names], link.axis)
                found |= zip(names, parts, strict=True)
        return found

    def touching(self, side: Side, names: Collection[str]) -> list[Link]:
        return [link for link in self.links if any(name in names for name in link.names[side])]

    def _pair(self) -> None:
        a, b = self.unpaired
        namesakes = [name for name in a if name in b and a[name].shape == b[name].shape]
        if len(namesakes) < min(len(a), len(b)) or len(a) != len(b):
            for name in namesakes:
                if _is_distinct(a[name]) and _equal(a[name], b[name]):
                    self._add(Link(((name,), (name,))))
            n_links = len(self.links)
            for link in self._by_value():
                self._add(link)
            # A layer that is added to a Sequential gives its name to another, so that names cannot be trusted.
            if any(link.names[0][0] in namesakes or link.names[1][0] in namesakes for link in self.links[n_links:]):
                namesakes = []
        for name in (name for name in namesakes if name in a and name in b):
            self._add(Link(((name,), (name,))))
        for link in self._by_order():
            if not _equal(self.join(link, 0, a), self.join(link, 1, b)):
                self.guessed.append(link)
            self._add(link)

    def _add(self, link: Link) -> None:
        self.links.append(link)
        self.is_by_name &= link.names[0] == link.names[1]
        for side in (0, 1):
            for name in link.names[side]:
                del self.unpaired[side][name]

    def _by_value(self) -> Iterator[Link]:
        for side in (0, 1):
            wholes, others = self.unpaired[side], self.unpaired[1 - side]
            for name in [name for name, whole in wholes.items() if _is_distinct(whole)]:
                whole = wholes[name]
                tilings = ((_tiling(whole, others, axis), axis, False) for axis in range(min(whole.ndim, 2)))
                turned = tuple(k for k, other in others.items() if whole.ndim == 2 and _equal(whole.T, other))[:1]
                for parts, axis, transposed in (*tilings, (turned, 0, True)):
                    if parts:
                        yield Link((parts, (name,)) if side else ((name,), parts), axis, transposed)
                        break

    def _by_order(self) -> Iterator[Link]:
        """The first of a kind, such as "bias", on one side is the first on the other, or the first few joined."""
        a, b = self.unpaired
        for is_by_kind in (True, False):
            for name in list(a):
                if name not in a:
                    continue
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


def _tiling(whole: Tensor, parts: Tensors, axis: int) -> tuple[str, ...]:
    """The parts whose values, joined along the axis, are the whole's."""
    names, start = list[str](), 0
    while start < whole.shape[axis]:
        rest = whole.narrow(axis, start, whole.shape[axis] - start)
        fitting = (
            name
            for name, part in parts.items()
            if name not in names and part.ndim == whole.ndim and 0 < part.shape[axis] <= rest.shape[axis]
            if _equal(rest.narrow(axis, 0, part.shape[axis]), part)
        )
        if (name := next(fitting, None)) is None:
            return ()
        names.append(name)
        start += parts[name].shape[axis]
    return tuple(names)


def _stacking(whole: Tensor, names: list[str], tensors: Tensors) -> tuple[str, ...]:
    """The first of the names, if their shapes make the whole's when joined along the first axis."""
    if tensors[names[0]].shape == whole.shape:
        return (names[0],)
    n_rows = 0
    for k, name in enumerate(names):
        if not whole.ndim or tensors[name].ndim != whole.ndim or tensors[name].shape[1:] != whole.shape[1:]:
            break
        if (n_rows := n_rows + len(tensors[name])) == len(whole):
            return tuple(names[: k + 1])
    return ()


def _is_distinct(weight: Tensor) -> bool:
    """Zeros and ones would match any other bias or norm."""
    return weight.numel() > 1 and bool((weight != weight.flatten()[0]).any())


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) if a.dtype == b.dtype else torch.equal(a.bfloat16(), b.bfloat16())
