"""A benchmark's figures, which are printed beside their targets. results.md gets the figures alone."""

import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple

from fastexp.support.machine import describe_machine

Times = Sequence[float]
MISSED = "MISSED"


class Row(NamedTuple):
    work: str
    ours: str
    against: str = ""
    ratio: str = ""
    target: str = ""


class Scorecard:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    @property
    def passed(self) -> bool:
        return not any(MISSED in row.target for row in self.rows)

    def faster(self, work: str, ours: Times, peer: str, theirs: Times, at_least: float | None = None) -> None:
        """The times are of the same rounds."""
        ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
        target = _target(median(ratios), at_least, None, "×")
        self._add(Row(work, _time(ours), f"{peer}: {_time(theirs)}", f"{_spread(ratios)} as fast", target))

    def costs(self, work: str, ours: Times, floor: str, theirs: Times, at_most: float | None = None) -> None:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        target = _target(median(ratios), None, at_most, "×")
        self._add(Row(work, _time(ours), f"{floor}: {_time(theirs)}", f"{_spread(ratios)} the time", target))

    def against_best(
        self,
        work: str,
        ours: Times,
        rivals: Mapping[str, Times],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> str:
        """A row for each rival, the fastest first, which has the target and whose name is returned."""
        names = sorted(rivals, key=lambda name: median(rivals[name]))
        for name in names:
            is_best = name == names[0]
            if at_most is None:
                self.faster(work if is_best else "", ours, name, rivals[name], at_least if is_best else None)
            else:
                self.costs(work if is_best else "", ours, name, rivals[name], at_most if is_best else None)
        return names[0]

    def memory(self, work: str, ours_mb: float, other: str, theirs_mb: float, at_most: float | None = None) -> None:
        ratio, against = ours_mb / theirs_mb, f"{other}: {_number(theirs_mb)} MiB"
        target = _target(ratio, None, at_most, "×")
        self._add(Row(work, f"{_number(ours_mb)} MiB", against, f"{ratio:.2f}× the memory", target))

    def figure(
        self, work: str, value: float, unit: str, *, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        self._add(Row(work, f"{_number(value)}{unit}", target=_target(value, at_least, at_most, unit)))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        print(" | ".join(filter(None, row)), flush=True)


def main(run: Callable[[Scorecard], None]) -> None:
    """One benchmark alone: it prints its rows, and exits with 1 if it misses a target."""
    print(describe_machine())
    run(card := Scorecard())
    sys.exit(not card.passed)


def _target(value: float, at_least: float | None, at_most: float | None, unit: str) -> str:
    if at_least is not None:
        return f"target ≥ {at_least:,g}{unit}: {MISSED if value < at_least else 'met'}"
    return "" if at_most is None else f"target ≤ {at_most:,g}{unit}: {MISSED if value > at_most else 'met'}"


def _number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 or value == int(value) else 1 if abs(value) >= 10 else 2}f}"


def _time(times: Times) -> str:
    seconds = median(times)
    return f"{_number(seconds)} s" if seconds >= 1 else f"{_number(1e3 * seconds)} ms"


def _spread(ratios: Times) -> str:
    if len(ratios) == 1:
        return f"{_number(ratios[0])}×"
    low, middle, high = map(_number, quantiles(ratios, n=4, method="inclusive"))
    return f"{middle}× ({low} to {high})"
