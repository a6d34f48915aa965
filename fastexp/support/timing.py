"""Speed-ups from timings that took turns, for sweeps, `fastexp.ab` and `check_pair` alike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

CONFIDENCE = 0.95

Unit = Literal["pairs of processes", "runs", "blocks of calls"]


@dataclass(frozen=True)
class Speedup:
    """The baseline's time divided by the candidate's, with a confidence interval over `n` independent timings."""

    median: float
    low: float
    high: float
    over: Unit
    n: int

    @classmethod
    def of(cls, times: Sequence[Sequence[float]], over: Unit, confidence: float = CONFIDENCE) -> "Speedup":
        """Estimate it from two or more (baseline, candidate) times.

        Ratios of times are taken as log-normal, so the median is their geometric mean, and the interval is Student's.
        """
        logs = [math.log(baseline / candidate) for baseline, candidate in times]
        mean, margin = statistics.fmean(logs), margin_of_mean(logs, confidence)
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), over, len(logs))

    def allows(self, ratio: float) -> bool:
        """Return whether the interval contains the ratio."""
        return self.low <= ratio <= self.high


def turn_order(number: int) -> tuple[int, int]:
    """Return the order of the two sides in that turn. In ABBA, a steady drift of the machine favours neither."""
    return (1, 0) if number % 2 else (0, 1)


def margin_of_mean(values: Sequence[float], confidence: float = CONFIDENCE) -> float:
    """Return half the width of Student's interval for the mean of two or more values."""
    from scipy.special import stdtrit  # scipy.stats takes a second to import.

    quantile = float(stdtrit(len(values) - 1, (1 + confidence) / 2))
    return quantile * statistics.stdev(values) / math.sqrt(len(values))
