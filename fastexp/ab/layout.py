"""The two scripts' parameters when first seen: how B's lie in A's, and whether their values are alike."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastexp.ab.recorder.settings import EDGE, WeightPiece
from fastexp.ab.steps import ZERO, Fingerprint, Step
from fastexp.support.pairing import Edges, Pairing, is_distinct

INITIAL_SIGMAS, FEWEST_VALUES = 6.0, 4


@dataclass
class Outline(Edges):
    step: int
    facts: dict[str, Any]
    fingerprint: Fingerprint = ZERO
    total: float = 0.0


Outlines = dict[str, Outline]


def outlines_of(steps: list[Step]) -> Outlines:
    found: Outlines = {}
    for step in steps:
        for number, rank in enumerate(step.ranks):
            for block in rank.get("outlines", ()):
                if number if block["replica"] is None else block["replica"]:
                    continue
                shape = tuple(block["shape"])
                edges = [np.zeros(min(n, EDGE)) for n in ((*shape, 1)[0], math.prod(shape[1:]))]
                whole = found.setdefault(block["name"], Outline(shape, edges, step.number or 0, block))
                whole.fingerprint = whole.fingerprint.plus(Fingerprint.of(block["fingerprint"]))
                whole.total += block["sum"]
                for edge, (start, values) in zip(whole.edges, block["edges"], strict=True):
                    edge[start : start + len(values)] = values
    return found


class Layout(Pairing):
    def __init__(self, a: Outlines, b: Outlines) -> None:
        super().__init__(a, b)
        self.guessed = [link for link in self.by_order if any(is_distinct(a[name]) for name in link.names[0])]
        self._a, self._b = a, b

    @property
    def pieces(self) -> dict[str, list[WeightPiece]] | None:
        """What B's recorder needs to treat its parameters as A's. None if it does so by itself."""
        if all(link.names[0] == link.names[1] and not link.transposed for link in self.links):
            return None
        found = {
            name: [WeightPiece(f"B's {name}", x.shape, (0, 0), x.size, (0, 0))] for name, x in self.unpaired[1].items()
        }
        for (ours, theirs), axis, transposed in self.links:
            offset = 0
            for in_a, in_b in ((in_a, in_b) for in_a in ours for in_b in theirs):
                size = (self._a[in_a] if ours[1:] else self._b[in_b]).size
                corner = (0, offset) if axis else (offset, 0)
                start, start_in_a = (corner, (0, 0)) if ours[1:] else ((0, 0), corner)
                found.setdefault(in_b, []).append(
                    WeightPiece(in_a, self._a[in_a].shape, start, size, start_in_a, transposed)
                )
                offset += size[axis]
        return found


def why_no_redraw(a: Outline, b: Outline) -> str | None:
    """Say why two parameters are not independent draws from one distribution."""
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
