"""How much faster a candidate's steps are, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastexp.report.runs import Run, edited_between
from fastexp.support.errors import listing

CONFIDENCE = 0.95
MAX_BLOCKS = 8
BETWEEN_PROCESSES = 1.15
"""Two runs of the same code can be this far apart, which their steps do not show. One pair's interval allows for it."""
MOST_OTHER_LOAD = 0.1
OVERLAP_FLAG = "Jobs overlapped in time, and may have slowed each other."


@dataclass(frozen=True)
class Speedup:
    median: float
    low: float
    high: float
    over: Literal["seeds", "steps", "runs"]
    n: int


def estimate_speedup(pairs: Sequence[tuple[Run, Run]]) -> Speedup | None:
    """From (baseline, candidate) pairs that differ in their seeds, or from one. None if there are too few steps.

    Ratios of times are taken as log-normal: the median is their geometric mean, and the interval is Student's. The
    steps of one pair are averaged in a few blocks first, because the noise of neighbours is correlated, and because a
    cost that comes once an epoch must count.
    """
    times = [[run.phase_times.sum(1) for run in pair] for pair in pairs]
    n_steps = min(len(side) for pair in times for side in pair)
    if n_steps < (1 if len(pairs) > 1 else 2):
        return None
    if len(pairs) == 1:
        times = list(
            map(list, zip(*(np.array_split(side, min(n_steps, MAX_BLOCKS)) for side in times[0]), strict=True))
        )
    means = [(baseline.mean(), candidate.mean()) for baseline, candidate in times]
    if len(pairs) > 1:
        return Speedup(*_interval(means), "seeds", len(pairs))
    return Speedup(*_interval(means, BETWEEN_PROCESSES), "steps", n_steps)


def speedup_over_runs(times: Sequence[tuple[float, float]]) -> Speedup | None:
    """From the (baseline, candidate) step times of runs that took turns."""
    return Speedup(*_interval(times), "runs", len(times)) if len(times) > 1 else None


def _interval(times: Sequence[tuple[float, float]], widening: float = 1.0) -> tuple[float, float, float]:
    from scipy.special import stdtrit

    logs = np.log([baseline / candidate for baseline, candidate in times])
    margin = stdtrit(len(logs) - 1, (1 + CONFIDENCE) / 2) * logs.std(ddof=1) / np.sqrt(len(logs)) + np.log(widening)
    median, low, high = np.exp(logs.mean() + np.array([0, -margin, margin])).tolist()
    return median, low, high


def timing_flags(baseline: Run, candidate: Run, runs: Sequence[Run]) -> list[str]:
    """Why the two runs' times and memory may not be comparable."""
    flags = [f"The runs differ in {key}." for key, value in baseline.machine.items() if candidate.machine[key] != value]
    if any(overlap(run, other) for run in (baseline, candidate) for other in runs):
        flags.append(OVERLAP_FLAG)
    elif (load := max(run.result.get("other_load") or 0 for run in (baseline, candidate))) > MOST_OTHER_LOAD:
        flags.append(f"Other programs took {load:.0%} of the cores during a run, which may have slowed it.")
    if names := edited_between(baseline, candidate):
        flags.append(f"The code was edited between the runs: {listing(names)}.")
    if baseline.resumed_from or candidate.resumed_from:
        flags.append("A run was resumed, so its times are of several processes, and its memory is the last one's.")
    if any(run.config["trainer"].get("profile_steps") for run in (baseline, candidate)):
        flags.append("The times include profiling.")
    if "checked" in (*baseline.impls.values(), *candidate.impls.values()):
        flags.append("The times include checking.")
    if not (baseline.config["trainer"]["isolate"] and candidate.config["trainer"]["isolate"]):
        flags.append("With trainer.isolate=false, a job's peak memory includes that of earlier jobs.")
    return flags


def order_flags(pairs: Sequence[tuple[Run, Run]]) -> list[str]:
    """If one side ran with all its seeds before the other began, a change in the machine's speed looks like a gain."""
    first, second = ([run.result.get("started", 0) for run in side] for side in zip(*pairs, strict=True))
    if len(pairs) > 1 and (max(first) < min(second) or max(second) < min(first)):
        return ["The sides did not take turns, so a drifting machine could bias this. Put seed=... before the impl."]
    return []


def overlap(a: Run, b: Run) -> bool:
    if a is b or "ended" not in a.result or "ended" not in b.result:
        return False
    return bool(a.result["started"] < b.result["ended"] and b.result["started"] < a.result["ended"])
