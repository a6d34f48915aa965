"""The result of every check: in words, as JSON and as Markdown, and what a test can require of it."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from fastexp.parity.costs import ROLES, Costs, memory_text, time_text
from fastexp.parity.values import Difference, Gap, GapName
from fastexp.support.errors import ArgumentError, check_choice, check_range
from fastexp.support.files import to_json
from fastexp.support.rendering import TextTable
from fastexp.support.timing import Speedup
from fastexp.verdict import Budget, Footprint, Judgement, Verdict

# How two sides' costs grow with a size: their exponents, where they cross, and a plot.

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

    def table(self) -> TextTable:
        rows = []
        for size, costs, same in zip(self.sizes, self.costs, self.same, strict=True):
            times, peaks = map(time_text, costs.seconds), map(memory_text, costs.peak_mb)
            rows.append(
                [f"{size:,}", "yes" if same else "NO", *times, f"{costs.speedup:.2f}x" if same else "-", *peaks]
            )
        return TextTable(["size", "same", *ROLES, "speed-up", *(f"{role} memory" for role in ROLES)], rows, 0)

    def figures(self) -> str:
        return "\n".join([self.table().as_text(), *self._growth_in_words()])

    def summary(self) -> str:
        return " ".join([*self._growth_in_words(), self._crossover_in_words()])

    def __str__(self) -> str:
        return f"{self.figures()}\n{self._crossover_in_words()}"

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


ERRORS_OF = {"output": "an output", "gradient": "a gradient", "input": "a changed input", "update": "an update"}
BIASES_IN = {
    "overall": "in how often a value occurs",
    "stretch": "within a stretch of positions",
    "position": "at a single position",
}
MAX_PRINTED_TEST = 3000


class Sampled(NamedTuple):
    """How a result was reached that holds in distribution only."""

    n: int
    """For each side and case."""
    false_alarm_rate: float

    def __str__(self) -> str:
        return f"over {self.n:,} draws a side, at a false-alarm rate of {100 * self.false_alarm_rate:g}%"


def allowed_gaps(allow: Iterable[str]) -> tuple[str, ...]:
    """Validate a check's argument `allow`."""
    names = tuple(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else (allow,)
    for name in names:
        check_choice("allow", name, get_args(GapName))
    return names


@dataclass
class PairResult:
    """The result of a check. It is truthy only for a pass, and printing it gives an explanation.

    Attributes:
        difference: None if none was seen. Otherwise it prints as a message, and has a `kind` (such as "value" or
            "shape"), `role` (such as "output" or "gradient"), `path`, `index`, `expected` and `found`.
        n_cases: The number of test cases compared. If there is a difference, the last one showed it.
        n_ties: The number of cases in which only the gradients differed, because rounding flipped a discrete choice.
        gradients_of: The inputs and parameters whose gradients were compared.
        notes: Remarks that do not fail the check.
        costs: None if not measured. Otherwise `seconds` per call and `peak_mb` in MiB, each as (reference, candidate),
            and the median `speedup` with its `speedup_interval` over `n_rounds`. After a
            difference it is no gain.
        first_divergence: The name of the first submodule that differs on equal inputs, or None.
        resolution: Roughly the smallest relative error that would have been detected, for "output", "gradient" or
            "update". From `check_distribution`, the smallest bias, "overall" or in a "stretch", and at one "position".
        conditions: What the result assumes, such as shared weights or a lower precision.
        not_compared: What the reference does and the check could not compare. Each has a `name` for `allow`.
        unit: What `n_cases` counts: "case", or "item", "batch", "step" or "size".
        compared: What was compared, in words, if it is not the outputs and `gradients_of`.
        draws: From `check_distribution`: `n` draws a side, and the `false_alarm_rate`.
        growth: From `check_scaling`: `sizes`, their `costs`, `time_exponents`, `memory_exponents` and `crossover`.
        reproduction: If `explore` found the difference, the source of a test that shows it.
        allowed: The names of the gaps that the caller accepts.
        is_exact: Whether everything that was compared is equal bit for bit.
    """

    difference: Difference | None = None
    n_cases: int = 0
    n_ties: int = 0
    gradients_of: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    _: KW_ONLY
    first_divergence: str | None = None
    resolution: dict[str, float] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    not_compared: list[Gap] = field(default_factory=list)
    unit: str = "case"
    compared: str | None = None
    draws: Sampled | None = None
    growth: Growth | None = None
    reproduction: str | None = None
    allowed: tuple[str, ...] = ()
    is_exact: bool = False

    @property
    def verdict(self) -> Literal["identical", "equivalent", "different", "unsettled"]:
        """The first two pass. It is `unsettled` if no difference was seen, but a gap is left that was not allowed."""
        if self.difference is not None:
            return "different"
        if self._open_gaps():
            return "unsettled"
        return "identical" if self.is_exact and not self.not_compared else "equivalent"

    def __bool__(self) -> bool:
        return self.verdict in ("identical", "equivalent")

    def __repr__(self) -> str:
        lines = self._findings()
        if costs := self.growth or self.costs:
            warning = "What each side costs, though they are not known to compute the same:"
            lines += [str(costs)] if self else [warning, costs.figures()]
        return "\n".join([*lines, *self.notes, *self._test()])

    def require(self, *, speedup: float | None = None, memory_ratio: float | None = None) -> Self:
        """Raise an `AssertionError` unless the check passes and the candidate reaches the targets. Returns the result.

        Args:
            speedup: The lower end of the speed-up's 95% interval must be at least this.
            memory_ratio: The candidate's peak memory must be at most this multiple of the reference's.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line.
        check_range("speedup", speedup, above=0)
        check_range("memory_ratio", memory_ratio, above=0)
        if not self:
            raise AssertionError(str(self))
        budgets = replace(self._judgement(), min_speedup=speedup, max_memory=memory_ratio).budgets
        misses = [self._describe_miss(budget) for budget in budgets if not budget.is_met]
        if misses:
            raise AssertionError("\n".join([*misses, str(self)]))
        return self

    def to_json(self) -> str:
        """Return the result as a JSON object: `verdict`, `same`, the printed `text`, and the attributes.

        NaN becomes null.
        """
        record: dict[str, Any] = {item.name: getattr(self, item.name) for item in fields(self)}
        record |= {
            "difference": self.difference and {"message": str(self.difference), **self.difference.as_record()},
            "gaps": [gap.name for gap in self.not_compared],
            "costs": self.costs and asdict(self.costs),
            "draws": self.draws and self.draws._asdict(),
            "growth": self.growth and self.growth.as_record(),
        }
        return to_json({"verdict": self.verdict, "same": bool(self), "text": str(self), **record}, indent=2)

    def to_markdown(self) -> str:
        """Return the result as Markdown, for a pull request or a CI job's summary."""
        costs = self.growth or self.costs
        heading = f"### {self._judgement().in_words()}"
        # As a code block, since it quotes the user's names and values.
        blocks = [heading, textwrap.indent("\n".join([*self._findings(), *self.notes, *self._test()]), "    ")]
        if costs:
            table = costs.table().as_markdown()
            blocks += [table, costs.summary()] if self else [table]
        return "\n\n".join(blocks) + "\n"

    def plot(self, path: str | Path | None = None) -> Any:
        """Return a matplotlib figure of the costs that `check_scaling` measured, and save it to any `path`."""
        if self.growth is None:
            raise ArgumentError("Only check_scaling gives a result to plot, and only if it measured time.")
        figure = self.growth.figure()
        if path is not None:
            figure.savefig(path)
        return figure

    def _judgement(self) -> Judgement:
        verdict = Verdict(self.verdict, " ".join(self._findings()), in_distribution=bool(self and self.draws))
        if self.costs is None or not self:
            return Judgement(verdict, None, (Footprint({}), Footprint({})))
        speedup = Speedup(self.costs.speedup, *self.costs.speedup_interval, "blocks of calls", self.costs.n_rounds)
        before, after = (Footprint({} if math.isnan(peak) else {"host": peak}) for peak in self.costs.peak_mb)
        return Judgement(verdict, speedup, (before, after))

    def _describe_miss(self, budget: Budget) -> str:
        if self.costs is None:
            return "Time and memory were not measured."
        (low, high), (before, after) = self.costs.speedup_interval, self.costs.peak_mb
        if budget.name == "min_speedup":
            advice = " A larger time_s narrows it." if budget.is_met is None else ""
            interval = f"{low:.2f}x to {high:.2f}x"
            return f"A speed-up of {budget.limit:g}x is required, but its 95% interval is {interval}.{advice}"
        if budget.measured is None:
            return "A memory ratio is required, but memory was not measured."
        return f"At most {budget.limit:g} of the reference's {before:.3g} MiB is required, not {after:.3g} MiB."

    def _findings(self) -> list[str]:
        return self._describe_agreement() if self.difference is None else self._describe_difference(self.difference)

    def _open_gaps(self) -> list[Gap]:
        return [gap for gap in self.not_compared if gap.name not in self.allowed]

    def _describe_agreement(self) -> list[str]:
        count = f"{self.n_cases:,} {self.unit}({'es' if self.unit == 'batch' else 's'})"
        opening = [f"The same on {count}", *([f"with {self.n_ties} tie(s)"] if self.n_ties else [])]
        if self.draws:
            opening = [f"The same in distribution on {count}", str(self.draws)]
        if gaps := self._open_gaps():
            names = list(dict.fromkeys([*self.allowed, *(gap.name for gap in gaps)]))
            return [
                f"{', '.join([f'UNSETTLED, on {count}', *self.conditions])}. Not compared: {'; '.join(gaps)}.",
                *dict.fromkeys(gap.remedy for gap in gaps if gap.remedy),
                f"No difference was seen otherwise. To accept that, pass allow={names!r}.",
            ]
        verdict = ", ".join([*opening, *self.conditions])
        if self.not_compared:
            verdict += f". Not compared, as allowed: {'; '.join(self.not_compared)}"
        gradients = f"the gradients of {', '.join(self.gradients_of)}" if self.gradients_of else "no gradients"
        lines = [f"{verdict}. Compared: {self.compared or f'the outputs, and {gradients}'}."]
        seen = {name: size for name, size in self.resolution.items() if size}
        if errors := [f"{size:.0e} of {ERRORS_OF[name]}" for name, size in seen.items() if name in ERRORS_OF]:
            lines.append(f"An error of about {' or '.join(errors)} would have been seen.")
        if biases := [f"{100 * size:.2g}% {BIASES_IN[name]}" for name, size in seen.items() if name in BIASES_IN]:
            lines.append(f"These biases would have shown: about {', or '.join(biases)}.")
        return lines

    def _describe_difference(self, difference: Difference) -> list[str]:
        where = f"DIFFERENT, on {self.unit} {self.n_cases}" if self.unit in ("case", "step") else "DIFFERENT"
        lines = [f"{', '.join([where, *self.conditions])}: {difference}"]
        if self.first_divergence:
            lines.append(f"The first submodule that differs on equal inputs is {self.first_divergence}.")
        if difference.worst_elements:
            lines += ["The worst elements:", *(f"  {line}" for line in difference.worst_elements)]
        return lines

    def _test(self) -> list[str]:
        if self.reproduction is None:
            return []
        if len(self.reproduction) > MAX_PRINTED_TEST:
            return [f"result.reproduction holds a test that shows it ({len(self.reproduction):,} characters)."]
        return ["This test shows it:", "", self.reproduction]
