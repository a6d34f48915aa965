"""The outcome of comparing two implementations, and its wording. Checks, sweeps and `fastexp.ab` all end in this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from fastexp.support.timing import Speedup

if TYPE_CHECKING:
    from fastexp.runs.verdicts import Settlement

VerdictName = Literal["identical", "equivalent", "different", "unsettled", "incomparable"]
MEANINGS: dict[VerdictName, str] = {
    "identical": "the same, bit for bit",
    "equivalent": "the same, up to rounding",
    "different": "not the same",
    "unsettled": "not settled yet",
    "incomparable": "cannot be compared",
}
EXIT_DIFFERENT, EXIT_CANNOT_TELL = 1, 3
LARGE_RATIO, LARGE_S, LARGE_SHARE, LARGE_MB = 2, 1, 0.1, 50
"""Preparation is a gain if it takes half the time and saves a second, and memory if it falls by 10% and 50 MiB."""
UNITS = {"host": "MiB", "GPU": "MiB on the GPU", "rank": "MiB on the largest rank"}


@dataclass(frozen=True)
class Verdict:
    name: VerdictName
    reason: str
    component: str | None = None
    step: int | None = None
    settlement: "Settlement | None" = None
    command: str = ""
    """The command with which the reason ends, if it advises one."""
    in_distribution: bool = False
    """The two sides drew other random numbers, and were compared in distribution."""
    resolution: float | None = None
    """The smallest relative error that the check would have seen, if that is known."""

    @property
    def is_comparable(self) -> bool:
        """Whether times and memory may be compared."""
        return self.name not in ("different", "incomparable")

    @property
    def passed(self) -> bool:
        return self.name in ("identical", "equivalent")


class Footprint(NamedTuple):
    """What one side took, beside the time of its steps."""

    peaks_mb: Mapping[str, float]
    """The peak memory of the "host", of the "GPU" and of the largest "rank", where it is known."""
    data_mb: float | None = None
    """The host's peak without what loading libraries took."""
    prepare_s: float = 0.0
    is_isolated: bool = True
    """Whether the peaks are this side's alone."""


@dataclass(frozen=True)
class Budget:
    name: Literal["min_speedup", "max_memory"]
    limit: float
    measured: float | None
    is_met: bool | None
    """None if the measurement cannot tell."""

    def __str__(self) -> str:
        outcome = {True: "is met", False: "is missed", None: "cannot be decided"}[self.is_met]
        figure = "it was not measured" if self.measured is None else f"the ratio is {self.measured:.2f}"
        return f"--{self.name.replace('_', '-')} {self.limit:g} {outcome}: {figure}."


@dataclass(frozen=True)
class Judgement:
    """Whether a candidate is the same as its baseline, how much faster it is, and what memory it saves."""

    verdict: Verdict
    speedup: Speedup | None
    footprints: tuple[Footprint, Footprint]
    flags: Sequence[str] = ()
    """Caveats on the times and the memory."""
    min_speedup: float | None = None
    max_memory: float | None = None

    @property
    def budgets(self) -> list[Budget]:
        """How a pass fares against the two limits. The host's peak and the GPU's must both meet `max_memory`."""
        budgets = []
        if self.verdict.passed and self.min_speedup:
            median = self.speedup.median if self.speedup else None
            is_met = None
            if self.speedup and not self.speedup.low < self.min_speedup <= self.speedup.high:
                is_met = self.speedup.low >= self.min_speedup
            budgets.append(Budget("min_speedup", self.min_speedup, median, is_met))
        if self.verdict.passed and self.max_memory:
            ratio = max((after / max(before, 1e-9) for _, before, after in self._peaks()), default=None)
            is_met = None if ratio is None else ratio <= self.max_memory
            budgets.append(Budget("max_memory", self.max_memory, ratio, is_met))
        return budgets

    @property
    def exit_status(self) -> int:
        are_met = [budget.is_met for budget in self.budgets]
        if False in are_met or self.verdict.name == "different":
            return EXIT_DIFFERENT
        return EXIT_CANNOT_TELL if None in are_met or not self.verdict.passed else 0

    @property
    def other_gains(self) -> list[str]:
        """Which of "preparation" and "memory" the candidate needs much less of. Each is measured only once."""
        baseline, candidate = self.footprints
        gains = []
        before_s, after_s = baseline.prepare_s, candidate.prepare_s
        if after_s and before_s > max(LARGE_RATIO * after_s, after_s + LARGE_S):
            gains.append("preparation")
        saves = any(before - after > max(LARGE_SHARE * before, LARGE_MB) for _, before, after in self._peaks())
        if saves and baseline.is_isolated and candidate.is_isolated:
            gains.append("memory")
        return gains

    @property
    def memory_change(self) -> str:
        if not self.verdict.is_comparable:
            return "-"
        return ", ".join(f"{after - before:+,.0f} {UNITS[where]}" for where, before, after in self._peaks())

    @property
    def data_memory_change(self) -> str:
        before, after = (footprint.data_mb for footprint in self.footprints)
        if before is None or after is None or not self.verdict.is_comparable:
            return "-"
        return f"{round(after - before):+,} MiB"

    def in_words(self) -> str:
        """Say what the verdict means, and how the speed compares."""
        claim = self._claim()
        return f"{claim[0].upper()}{claim[1:]}.{self._gain_elsewhere()}"

    def in_full(self) -> str:
        """Say the verdict, the speed-up with its interval, the memory and the budgets."""
        text, speedup = f"{self.verdict.name}: {self._claim()}", self.speedup
        if speedup:
            interval = f"{speedup.low:.2f}x to {speedup.high:.2f}x"
            text += f" (speed-up {interval}, a 95% interval over {speedup.n:,} {speedup.over})"
        text += f".{self._gain_elsewhere()}"
        if self.verdict.is_comparable and self.memory_change:
            data = f", and without libraries by {self.data_memory_change}" if self.data_memory_change != "-" else ""
            text += f" Peak memory changes by {self.memory_change}{data}."
        return " ".join([text, *map(str, self.budgets)])

    def _claim(self) -> str:
        """Claim a gain or a loss only where the interval excludes 1."""
        meaning = "the same in distribution" if self.verdict.in_distribution else MEANINGS[self.verdict.name]
        if self.speedup is None:
            return meaning
        if self.speedup.allows(1):
            return f"{meaning}, with no clear difference in speed"
        if self.speedup.low > 1:
            return f"{meaning}, and {self.speedup.median:.2f} times as fast"
        return f"{meaning}, and {1 / self.speedup.median:.2f} times as slow"

    def _gain_elsewhere(self) -> str:
        if self.speedup and self.speedup.allows(1) and self.other_gains:
            return f" The gain is in {' and '.join(self.other_gains)}, not in the step."
        return ""

    def _peaks(self) -> list[tuple[str, float, float]]:
        before, after = (footprint.peaks_mb for footprint in self.footprints)
        return [(where, before[where], after[where]) for where in before if where in after]
