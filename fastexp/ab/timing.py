"""Step times and peak memory, from runs that have only a clock in them, and that take turns."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from fastexp.ab.checking import Side
from fastexp.ab.cleaning import processes_of
from fastexp.ab.processes import Failed, Running, Script, Workspace
from fastexp.ab.recorder.messages import Message
from fastexp.support.memory import MIB, peak_rss_mb
from fastexp.support.terminal import progress

MOST_STEPS, FEWEST_STEPS, WARMUP_STEPS = 60, 8, 3


class Timed(NamedTuple):
    step_times: NDArray[np.float64]
    peak_mb: float
    peak_device_mb: float
    device: str


def time_in_turns(
    scripts: tuple[Script, Script], sides: tuple[Side, Side], space: Workspace, n_rounds: int
) -> list[tuple[Timed, Timed]]:
    """Each round swaps which goes first. With half the checked steps each, three rounds cost less than the check."""
    n_checked = len(sides[0].ticks)
    n_steps = min(max(n_checked // 2, FEWEST_STEPS), MOST_STEPS, n_checked)
    kept = np.arange(min(WARMUP_STEPS, max(n_steps - 2, 1)), n_steps)
    evaluates = np.logical_or(sides[0].evaluates, sides[1].evaluates)[kept]
    if 2 * evaluates.sum() < len(kept):  # Otherwise it belongs to the step, as a teacher's forward pass does.
        kept = kept[~evaluates]
    rounds: list[tuple[Timed, Timed]] = []
    with progress("Timing", 2 * n_rounds) as advance:
        for number in range(1, n_rounds + 1 if len(kept) else 0):
            timed = {}
            for k in (0, 1) if number % 2 else (1, 0):
                timed[k] = _time(scripts[k], sides[k], kept, space, number)
                advance(1, "")
            rounds.append((timed[0], timed[1]))
    return rounds


def _time(script: Script, side: Side, steps: NDArray[np.int64], space: Workspace, number: int) -> Timed:
    ticks, ranks = np.array(side.ticks), list[Message]()
    with Running(script, f"Timed run {number} of {script.name}", space, n_ticks=int(ticks[steps[-1]])) as run:
        while len(ranks) < side.n_ranks:
            if (received := run.receive(n_steps=len(steps))) is None:
                raise Failed(script, f"{run.label} ended early. Its log is {run.log}.")
            ranks.append(received[1])
        peak_mb = _peak_mb(run, {rank["pid"] for rank in ranks})
    ends = np.array(ranks[0]["times"])
    times = ends[ticks[steps] - 1] - ends[ticks[steps - 1] - 1]
    return Timed(times, peak_mb, max(rank["peak_device_mb"] for rank in ranks), ranks[0]["device"])


def _peak_mb(run: Running, ranks: set[int]) -> float:
    """The ranks' peaks, and what their workers hold for themselves. They all wait for an answer meanwhile."""
    total = 0.0
    for process in processes_of(run.folder):
        with suppress(psutil.Error, OSError):
            if process.pid in ranks:
                total += peak_rss_mb(process.pid)
            elif ranks & {parent.pid for parent in process.parents()}:
                total += process.memory_full_info().uss / MIB
    return total
