"""A script's steps as they were recorded, with those of its ranks put together."""

import base64
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from fastexp.ab.processes import Record, Running

N_PROJECTIONS = 8
"""As in `support.fingerprints`, which this command cannot import without waiting for torch."""
OF_CALLS = ("input", "target", "layer", "output", "centred", "sigmoid")
"""These kinds add up over ranks. The others belong to weights, which are whole on each rank or sharded."""


class StepPlace(NamedTuple):
    kind: str
    name: str
    label: str = ""
    phase: str = ""


class Fingerprint(NamedTuple):
    squares: float
    n: float
    """Of elements, or of rows if it is from a call."""
    projections: tuple[float, ...]

    @classmethod
    def of(cls, numbers: Any) -> "Fingerprint":
        return cls(numbers[0], numbers[1], tuple(numbers[2:]))

    def plus(self, other: "Fingerprint") -> "Fingerprint":
        sums = tuple(x + y for x, y in zip(self.projections, other.projections, strict=True))
        return Fingerprint(self.squares + other.squares, self.n + other.n, sums)

    def distance(self, other: "Fingerprint") -> float:
        """Return an estimate of the norm of the two tensors' difference."""
        distance = math.dist(self.projections, other.projections) / math.sqrt(N_PROJECTIONS)
        return math.inf if math.isnan(distance) else distance


ZERO = Fingerprint(0, 0, (0.0,) * N_PROJECTIONS)


class Step:
    """Indexing gives a fact of its first rank. The step without a number holds what followed a script's last one."""

    def __init__(self, ranks: list[Record]) -> None:
        self.ranks, self.number = ranks, ranks[0].get("number")
        self.loss: float = sum(rank["loss"] for rank in ranks) / len(ranks)

    def __getitem__(self, fact: str) -> Any:
        return self.ranks[0].get(fact)

    def on_any_rank(self, fact: str) -> bool:
        return any(rank.get(fact) for rank in self.ranks)

    @cached_property
    def replicas(self) -> dict[StepPlace, list[Fingerprint]]:
        """For each place, the fingerprint of each whole copy that the ranks hold."""
        found = defaultdict[StepPlace, dict[int, Fingerprint]](dict)
        seen: set[tuple[StepPlace, Fingerprint]] = set()
        for number, rank in enumerate(self.ranks):
            for place, own in fingerprints_in(rank):
                if place.kind in OF_CALLS and (place, own) in seen:  # Ranks often all get the same rows.
                    continue
                seen.add((place, own))
                replica = 0 if place.kind in OF_CALLS else rank["shards"].get(place.name, number)
                found[place][replica] = found[place].get(replica, ZERO).plus(own)
        if self.loss and math.isfinite(self.loss):
            found[StepPlace("loss", "")][0] = Fingerprint(self.loss * self.loss, 1, (self.loss,) * N_PROJECTIONS)
        return {place: list(copies.values()) for place, copies in found.items()}

    def of(self, kind: str, phase: str = "") -> dict[StepPlace, Fingerprint]:
        return {p: copies[0] for p, copies in self.replicas.items() if p.kind == kind and phase in ("", p.phase)}


def fingerprints_in(record: Record) -> Iterator[tuple[StepPlace, Fingerprint]]:
    numbers, width = array("d", base64.b64decode(record["numbers"])), 2 + N_PROJECTIONS
    for k, place in enumerate(record["places"]):
        yield StepPlace(*place), Fingerprint.of(numbers[k * width : (k + 1) * width])


def steps_of(run: Running) -> Iterator[Step]:
    """Yield each step as soon as all ranks have recorded it."""
    # The last is the one that the run was stopped at, or its ending.
    waiting, endings, n_steps = defaultdict[int, dict[int, Record]](dict), dict[int, Record](), 0
    for rank, record in run.records():
        if "number" not in record:  # The command may go on to another program.
            endings[rank] = record
            continue
        endings.pop(rank, None)
        waiting[record["number"]][rank] = record
        while len(waiting[n_steps + 1]) == record["n_ranks"]:
            n_steps += 1
            step = Step([own for _, own in sorted(waiting.pop(n_steps).items())])
            yield step
            if step.on_any_rank("is_last"):
                return
    if endings:
        yield Step([own for _, own in sorted(endings.items())])
    elif n_steps:
        raise run.failure(f"died after step {n_steps:,}")
