"""Reducing a round to a few numbers for each tensor: its size, and how far B and the probes are from it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastexp.ab.layout import Layout, Side
from fastexp.ab.lockstep import COARSE_ULPS, Lockstep, Ranks, Round
from fastexp.ab.recorder.messages import SketchKey, Step

Kind = Literal["input", "target", "output", "loss", "unclipped", "gradient", "update", "buffer"]
FLOOR_ULPS = 8
SETTINGS_RTOL = 1e-5
"""A learning rate may be kept in a float32 tensor."""


class Place(NamedTuple):
    kind: Kind
    name: str = ""
    """A parameter or a buffer. For a sketch, the first parameter of the module that was called."""
    phase: str = "training"
    number: int = 0
    shape: tuple[int, ...] = ()


Values = dict[Place, Tensor]


class Gap(NamedTuple):
    """Norms: of A's tensor, and of others' differences from it."""

    size: float
    error: float
    """B's."""
    coarse: float
    """The further probe's."""
    fine: float
    """What the probes show of rounding alone, as if they had moved each weight by one unit in its last place."""
    floor: float
    """The least noise to assume."""


@dataclass
class Measured:
    number: int
    gaps: dict[Place, Gap] = field(default_factory=dict)
    n_rows: dict[Place, tuple[int, int]] = field(default_factory=dict)
    """In A and in B, of the sketches that cannot be compared since the two have different numbers of rows."""
    losses: tuple[float, float] = (0.0, 0.0)
    draws: tuple[dict[str, int], dict[str, int]] = field(default_factory=lambda: ({}, {}))
    clips: tuple[bool, bool] = (False, False)
    n_workers: tuple[int, int] = (0, 0)
    is_by_hand: bool = False
    other_setting: str | None = None

    def of(self, kind: Kind, phase: str = "training") -> dict[Place, Gap]:
        return {place: gap for place, gap in self.gaps.items() if (place.kind, place.phase) == (kind, phase)}

    def unequal(self, kind: Kind, phase: str = "training") -> dict[Place, tuple[int, int]]:
        return {place: n for place, n in self.n_rows.items() if (place.kind, place.phase) == (kind, phase)}


def measure(number: int, found: Round, lockstep: Lockstep) -> Measured:
    a, b, layout = found.a[0], found.b[0], lockstep.layout
    measured = Measured(
        number,
        losses=(_loss(found.a), _loss(found.b)),
        draws=(a["draws"], b["draws"]),
        clips=(a["clips"], b["clips"]),
        n_workers=(a["n_workers"], b["n_workers"]),
        is_by_hand=not (a["settings"] and b["settings"]),
        other_setting=next(filter(None, (_other_setting(a, rank, layout) for rank in found.b)), None),
    )
    _measure_sketches(measured, found, lockstep)
    _measure_tensors(measured, found, lockstep)
    return measured


def _measure_sketches(measured: Measured, found: Round, lockstep: Lockstep) -> None:
    """Each column is sorted, since micro-batches and ranks may take the rows in any order."""
    layout, eps = lockstep.layout, torch.finfo(lockstep.precision).eps
    theirs = {link.names[1][0]: link.names[0][0] for link in layout.links}
    a, up, down = (_sketches(ranks, {}) for ranks in (found.a, *found.probes))
    b = _sketches(found.b, theirs)
    for place in {**a, **b}:
        if place not in a or place not in b or len(a[place]) != len(b[place]):
            measured.n_rows[place] = len(a.get(place, ())), len(b.get(place, ()))
            continue
        expected, size = a[place], _norm(a[place])
        moves = [x[place] - expected for x in (up, down) if place in x and x[place].shape == expected.shape]
        # The probes move in opposite directions, so their mean shows the rounding in a smooth function.
        coarse, fine = math.inf, math.inf
        if len(moves) == 2:
            coarse = max(map(_norm, moves))
            fine = math.hypot(coarse / COARSE_ULPS, _norm(moves[0] + moves[1]) / 2, eps * size)
        floor = FLOOR_ULPS * min(eps, 1e-4) * size if place.kind in ("input", "target") else _floor(eps) * size
        measured.gaps[place] = Gap(size, _norm(b[place] - expected), coarse, fine, floor)


def _sketches(ranks: Ranks, names: dict[str, str]) -> Values:
    def place(key: SketchKey) -> Place:
        phase, kind, name, number, shape = key
        return Place(kind, names.get(name, name), phase, number, shape)  # type: ignore[arg-type]

    parts = defaultdict[Place, list[Tensor]](list)
    for rank in ranks:
        for key, rows in rank["sketches"].items():
            # Ranks often all evaluate on the same rows.
            if key[0] == "training" or not any(torch.equal(rows, other) for other in parts[place(key)]):
                parts[place(key)].append(rows)
    values = {where: torch.cat(rows).sort(0).values for where, rows in parts.items()}
    if (loss := _loss(ranks)) and math.isfinite(loss):
        values[Place("loss")] = torch.tensor([loss], dtype=torch.float64)
    return values


def _measure_tensors(measured: Measured, found: Round, lockstep: Lockstep) -> None:
    layout, eps = lockstep.layout, torch.finfo(lockstep.precision).eps
    expected, given = _tensors(found.a[0], 0, layout), _tensors(found.b[0], 1, layout)
    changed = {*found.a[0]["changed_buffers"], *found.b[0]["changed_buffers"]}  # The others are constants.
    places = [place for place in {**expected, **given} if place.kind != "buffer" or place.name in changed]
    places = [place for place in places if _is_comparable(place, expected, given)]
    for place in places:
        expected.setdefault(place, torch.zeros_like(given[place]) if place in given else torch.zeros(()))

    def errors(ranks: Ranks, side: Side) -> dict[Place, float]:
        """Ranks have their own buffers and unclipped gradients, but must all make the same update."""
        worst = dict.fromkeys(places, 0.0)
        for rank in ranks:
            values = _tensors(rank, side, layout)
            for place in places:
                if not rank["rank"] or place.kind == "update" or (place.kind == "gradient" and not measured.is_by_hand):
                    worst[place] = max(worst[place], _distance(expected[place], values.get(place)))
        return worst

    own, up, down = errors(found.b, 1), errors(found.probes[0], 0), errors(found.probes[1], 0)
    sizes = {place: _norm(expected[place]) for place in places}
    weights = layout.joined(0, lockstep.weights)
    for kind in ("unclipped", "gradient", "update", "buffer"):
        alike = [place for place in places if place.kind == kind]
        rms = math.hypot(*map(sizes.__getitem__, alike)) / math.sqrt(sum(expected[p].numel() for p in alike) or 1)
        for place in alike:
            floor = _floor(eps) * sizes[place]
            if kind == "update":
                floor = max(floor / 2, torch.finfo(lockstep.weights_dtype).eps / 2 * _norm(weights[place.name]))
            elif kind != "buffer":  # A gradient that is zero in theory holds the rounding of the others.
                floor += eps * rms * math.sqrt(expected[place].numel()) / 10
            coarse = max(up[place], down[place])
            fine = max(coarse / COARSE_ULPS, eps * sizes[place])
            measured.gaps[place] = Gap(sizes[place], own[place], coarse, fine, floor)


def _tensors(step: Step, side: Side, layout: Layout) -> Values:
    by_kind: dict[Kind, dict[str, Tensor]] = {
        "unclipped": layout.joined(side, step["unclipped"]),
        "gradient": layout.joined(side, step["gradients"]),
        "update": layout.joined(side, step["updates"]),
        "buffer": step["buffers"] if layout.is_by_name else {},
    }
    return {Place(kind, name): x for kind, tensors in by_kind.items() for name, x in tensors.items()}


def _is_comparable(place: Place, a: Values, b: Values) -> bool:
    gradient, unclipped = Place("gradient", place.name), Place("unclipped", place.name)
    if place.kind == "buffer":
        return place in a and place in b and a[place].shape == b[place].shape
    if place.kind == "unclipped":  # A generator's backward pass gives the critic gradients that nobody uses.
        return gradient in a or gradient in b
    if place.kind == "gradient":  # If a side has it but does not use it, the updates show that.
        return all(gradient in side or unclipped not in side for side in (a, b))
    return True


def _other_setting(a: Step, b: Step, layout: Layout) -> str | None:
    for link in layout.links:
        for ours, theirs in ((ours, theirs) for ours in link.names[0] for theirs in link.names[1]):
            expected, found = a["settings"].get(ours, {}), b["settings"].get(theirs, {})
            for key in (key for key in expected if key in found and not _are_close(expected[key], found[key])):
                where = f" on rank {b['rank']}" if b["rank"] else ""
                return f"{key} is {_shown(found[key])} in B{where}, but {_shown(expected[key])} in A, for {ours}"
    return None


def _are_close(a: float | list[float] | None, b: float | list[float] | None) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return all(map(_are_close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=SETTINGS_RTOL)
    return True  # They mean different things, and only the updates can tell.


def _shown(value: float | list[float] | None) -> str:
    return f"({', '.join(map(_shown, value))})" if isinstance(value, list) else f"{value:.6g}" if value else "0"


def _floor(eps: float) -> float:
    return eps * FLOOR_ULPS if eps < 1e-4 else eps / 2


def _loss(ranks: Ranks) -> float:
    return sum(rank["loss"] for rank in ranks) / len(ranks)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64)))


def _distance(expected: Tensor, found: Tensor | None) -> float:
    if found is not None and found.shape != expected.shape:
        return math.inf
    distance = _norm(expected if found is None else found - expected)
    return math.inf if math.isnan(distance) else distance
