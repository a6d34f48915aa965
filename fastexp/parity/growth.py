"""How two sides' costs grow with a size: their exponents, where they cross, and a plot."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fastexp.parity.costs import ROLES, Costs, aligned, memory_text, time_text

FITTED_SIZES = 3
"""Exponents are fitted to the largest sizes, since a fixed overhead flattens the curve at small ones."""


@dataclass(frozen=True)
class Growth:
    """The costs at each of some ascending sizes. An exponent of 1 is linear, 2 is quadratic, and NaN is unknown."""

    sizes: list[float]
    costs: list[Costs]
    same: list[bool]

    @property
    def time_exponents(self) -> tuple[float, float]:
        return self._exponents([costs.seconds for costs in self.costs])

    @property
    def memory_exponents(self) -> tuple[float, float]:
        return self._exponents([costs.peak_mb for costs in self.costs])

    @property
    def crossover(self) -> float | None:
        """The size at which the faster side last changes, between two sizes at which one is clearly faster."""
        clear = self._clear_speedups()
        for (small, before), (large, after) in reversed(list(pairwise(clear))):
            if (before > 1) != (after > 1):
                return float(small * (large / small) ** (math.log(before) / math.log(before / after)))
        return None

    def rows(self) -> list[list[str]]:
        rows = [["size", "same", *ROLES, "speed-up", *(f"{role} memory" for role in ROLES)]]
        for size, costs, same in zip(self.sizes, self.costs, self.same, strict=True):
            times, peaks = map(time_text, costs.seconds), map(memory_text, costs.peak_mb)
            rows.append(
                [f"{size:,}", "yes" if same else "NO", *times, f"{costs.speedup:.2f}x" if same else "-", *peaks]
            )
        return rows

    def table(self) -> str:
        return "\n".join([aligned(self.rows()), *self._growth_in_words()])

    def summary(self) -> str:
        return " ".join([*self._growth_in_words(), self._crossover_in_words()])

    def __str__(self) -> str:
        return f"{self.table()}\n{self._crossover_in_words()}"

    def as_record(self) -> dict[str, Any]:
        derived = ("time_exponents", "memory_exponents", "crossover")
        return asdict(self) | {name: getattr(self, name) for name in derived}

    def figure(self) -> Any:
        from matplotlib.figure import Figure

        figure = Figure((9, 3.6), layout="constrained")
        time, memory = figure.subplots(1, 2)
        for axes, name, label, exponents in [
            (time, "seconds", "seconds a call", self.time_exponents),
            (memory, "peak_mb", "peak memory (MiB)", self.memory_exponents),
        ]:
            for k, (role, exponent) in enumerate(zip(ROLES, exponents, strict=True)):
                values = [getattr(costs, name)[k] or math.nan for costs in self.costs]
                axes.plot(
                    self.sizes, values, "o-", label=role if math.isnan(exponent) else f"{role}: {_power(exponent)}"
                )
            axes.set(
                xscale="log", yscale="log" if not np.isnan(exponents).all() else "linear", xlabel="size", ylabel=label
            )
            axes.legend()
        if self.crossover:
            time.axvline(self.crossover, color="grey", linestyle=":")
        if not all(self.same):
            figure.suptitle("The two sides do not compute the same")
        return figure

    def _exponents(self, pairs: list[tuple[float, float]]) -> tuple[float, float]:
        sizes = np.log(self.sizes[-FITTED_SIZES:])
        reference, candidate = (
            float(np.polyfit(sizes, np.log(values), 1)[0]) if len(sizes) > 1 and (values > 0).all() else math.nan
            for values in np.array(pairs[-FITTED_SIZES:]).T
        )
        return reference, candidate

    def _clear_speedups(self) -> list[tuple[float, float]]:
        measured = zip(self.sizes, self.costs, strict=True)
        return [(size, c.speedup) for size, c in measured if not c.speedup_interval[0] <= 1 <= c.speedup_interval[1]]

    def _growth_in_words(self) -> list[str]:
        sentences = []
        for name, exponents in {"Time": self.time_exponents, "Memory": self.memory_exponents}.items():
            known = [
                f"{_power(x)} for the {role}" for role, x in zip(ROLES, exponents, strict=True) if not math.isnan(x)
            ]
            if known:
                sentences.append(f"{name} grows as {' and as '.join(known)}.")
        return sentences

    def _crossover_in_words(self) -> str:
        if not (clear := self._clear_speedups()):
            return "Neither side is clearly faster at any size."
        faster = "candidate" if clear[-1][1] > 1 else "reference"
        if self.crossover:
            return f"The {faster} is faster from a size of about {float(f'{self.crossover:.2g}'):,g}."
        return f"The {faster} is faster at {len(clear)} of {len(self.sizes)} sizes, and clearly slower at none."


def _power(exponent: float) -> str:
    return f"size^{round(exponent, 2) + 0:.2f}"
