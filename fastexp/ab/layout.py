"""Which of B's parameters are which of A's, when a rewrite has renamed, transposed, fused or split them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastexp.ab.recorder.settings import EDGE, Piece
from fastexp.ab.steps import ZERO, Fingerprint, Step

INITIAL_SIGMAS, FEWEST_VALUES = 6.0, 4


@dataclass
class Outline:
    """A parameter when it was first seen. As a matrix, it is known by its first column and its first row."""

    shape: tuple[int, ...]
    step: int
    facts: dict[str, Any]
    edges: list[Any] = field(default_factory=list)
    fingerprint: Fingerprint = ZERO
    total: float = 0.0

    @property
    def size(self) -> tuple[int, int]:
        return (*self.shape, 1, 1)[0], (*self.shape, 1, 1)[1]

    @property
    def sample(self) -> Any:
        return np.concatenate([self.edges[0], self.edges[1][1:]])


Outlines = dict[str, Outline]


class Link(NamedTuple):
    """A's parts, joined along the axis, are B's parts joined. At most one side has several."""

    names: tuple[tuple[str, ...], tuple[str, ...]]
    axis: int = 0
    transposed: bool = False


def outlines_of(steps: list[Step]) -> Outlines:
    found: Outlines = {}
    for step in steps:
        for number, rank in enumerate(step.ranks):
            for block in rank.get("outlines", ()):
                if number if block["replica"] is None else block["replica"]:
                    continue
                shape = tuple(block["shape"])
                edges = [np.zeros(min(n, EDGE)) for n in ((*shape, 1)[0], math.prod(shape[1:]))]
                whole = found.setdefault(block["name"], Outline(shape, step.number or 0, block, edges))
                whole.fingerprint = whole.fingerprint.plus(Fingerprint.of(block["fingerprint"]))
                whole.total += block["sum"]
                for edge, (start, values) in zip(whole.edges, block["edges"], strict=True):
                    edge[start : start + len(values)] = values
    return found


class Layout:
    def __init__(self, a: Outlines, b: Outlines) -> None:
        self.links: list[Link] = []
        self.unpaired = dict(a), dict(b)
        self.guessed: list[Link] = []
        """Those that only their order and shapes speak for."""
        self._a, self._b = a, b
        self._pair()

    @property
    def pieces(self) -> dict[str, list[Piece]] | None:
        """What B's recorder needs to treat its parameters as A's. None if it does so by itself."""
        if all(link.names[0] == link.names[1] and not link.transposed for link in self.links):
            return None
        found = {name: [Piece(f"B's {name}", x.shape, (0, 0), x.size, (0, 0))] for name, x in self.unpaired[1].items()}
        for (ours, theirs), axis, transposed in self.links:
            offset = 0
            for in_a, in_b in ((in_a, in_b) for in_a in ours for in_b in theirs):
                size = (self._a[in_a] if ours[1:] else self._b[in_b]).size
                corner = (0, offset) if axis else (offset, 0)
                start, start_in_a = (corner, (0, 0)) if ours[1:] else ((0, 0), corner)
                found.setdefault(in_b, []).append(Piece(in_a, self._a[in_a].shape, start, size, start_in_a, transposed))
                offset += size[axis]
        return found

    def _pair(self) -> None:
        a, b = self.unpaired
        namesakes = [name for name in a if name in b and a[name].shape == b[name].shape]
        for name in (name for name in namesakes if _is_distinct(a[name]) and _holds(a[name], b[name], 0, 0)):
            self._add(Link(((name,), (name,))))
        n_links = len(self.links)
        for link in self._by_value():
            self._add(link)
        # A layer that is added to a Sequential gives its name to another, so that names cannot be trusted.
        moved = [link.names for link in self.links[n_links:] if link.names[0] != link.names[1]]
        if not any(ours[0] in namesakes or theirs[0] in namesakes for ours, theirs in moved):
            for name in (name for name in namesakes if name in a and name in b):
                self._add(Link(((name,), (name,))))
        for link in self._by_order():
            if any(_is_distinct(a[name]) for name in link.names[0]):
                self.guessed.append(link)
            self._add(link)

    def _add(self, link: Link) -> None:
        self.links.append(link)
        for side, names in zip(self.unpaired, link.names, strict=True):
            for name in names:
                del side[name]

    def _by_value(self) -> Iterator[Link]:
        for side in (0, 1):
            wholes, others = self.unpaired[side], self.unpaired[1 - side]
            for name in [name for name, whole in wholes.items() if _is_distinct(whole)]:
                whole = wholes[name]
                tilings = ((_tiling(whole, others, axis), axis, False) for axis in range(1 + (len(whole.shape) == 2)))
                turned = tuple(k for k, other in others.items() if _is_transpose(whole, other))[:1]
                for parts, axis, transposed in (*tilings, (turned, 0, True)):
                    if parts:
                        yield Link((parts, (name,)) if side else ((name,), parts), axis, transposed)
                        break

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


def why_no_redraw(a: Outline, b: Outline) -> str | None:
    """Why two parameters are not independent draws from one distribution."""
    n, x, y = a.fingerprint.n, a.sample, b.sample
    if n < FEWEST_VALUES:  # Too few to tell. But no layer draws its bias beyond 1, or as a round number.
        is_chosen = any(abs(v).max() >= 1 or np.allclose(v, v.round(3), 1e-6, 0) for v in (x, y))
        return f"it starts with {y[0]:.4g} in B, but {x[0]:.4g} in A" if is_chosen else None
    (mean_a, spread_a), (mean_b, spread_b) = (
        (own.total / n, math.sqrt(max(own.fingerprint.squares / n - (own.total / n) ** 2, 1e-300))) for own in (a, b)
    )
    margin = INITIAL_SIGMAS / math.sqrt(n)
    if (
        abs(mean_a - mean_b) > margin * math.hypot(spread_a, spread_b)
        or abs(math.log(spread_b / spread_a)) > 2 * margin
    ):
        return f"its mean and spread are {mean_b:.3g} and {spread_b:.3g} in B, but {mean_a:.3g} and {spread_a:.3g} in A"
    if x.std() and y.std() and np.corrcoef(x, y)[0, 1] > max(0.5, min(INITIAL_SIGMAS / math.sqrt(len(x)), 0.99999)):
        return f"B's is an altered copy of A's, off by {math.dist(x, y) / math.hypot(*x):.2g} of its norm"
    return None


def _tiling(whole: Outline, parts: Outlines, axis: int) -> tuple[str, ...]:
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


def _holds(whole: Outline, part: Outline, axis: int, start: int) -> bool:
    others = [(*shape[:axis], *shape[axis + 1 :]) for shape in (whole.shape, part.shape)]
    if others[0] != others[1] or start + part.size[axis] > whole.size[axis]:
        return False
    along = whole.edges[axis][start : start + part.size[axis]]
    is_equal = len(along) > 0 and _equal(along, part.edges[axis][: len(along)])
    return is_equal and (start > 0 or _equal(whole.edges[1 - axis], part.edges[1 - axis]))


def _is_transpose(a: Outline, b: Outline) -> bool:
    return len(a.shape) == 2 and a.shape == b.shape[::-1] and all(map(_equal, a.edges, b.edges[::-1]))


def _stacking(whole: Outline, names: list[str], outlines: Outlines) -> tuple[str, ...]:
    """The first of the names, if their shapes make the whole's when joined along the first axis."""
    n_rows = 0
    for k, name in enumerate(names):
        if outlines[name].shape[1:] != whole.shape[1:]:
            break
        if (n_rows := n_rows + outlines[name].size[0]) == whole.size[0]:
            return tuple(names[: k + 1])
    return ()


def _is_distinct(weight: Outline) -> bool:
    """Zeros and ones would match any other bias or norm."""
    return bool(np.ptp(weight.sample) > 0)


def _equal(a: Any, b: Any) -> bool:
    """Within the rounding of bfloat16."""
    return bool(abs(a[0] - b[0]) <= 0.01 * abs(a[0]) + 1e-7 and np.allclose(a, b, 0.01, 1e-7))
