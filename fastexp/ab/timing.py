"""Step times and peak memory, from runs that have only a clock in them, and the scripts as a report's runs."""

import statistics
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from fastexp.ab.processes import Running, Script, Workspace
from fastexp.ab.profiles import where_the_gain_lies
from fastexp.ab.recorder.settings import RecorderSettings
from fastexp.ab.steps import Step
from fastexp.runs.folder import Curves, Result, RunFolder
from fastexp.runs.reading import ScriptRun
from fastexp.support.machine import hardware
from fastexp.support.memory import MIB, peak_rss_mb
from fastexp.support.secrets import masked
from fastexp.support.timing import Speedup, turn_order

MOST_STEPS, FEWEST_STEPS, WARMUP_STEPS = 60, 8, 3


class Timed(NamedTuple):
    step_s: float
    peak_mb: float
    peak_device_mb: float
    device: str


class Timing(NamedTuple):
    runs: tuple[list[Timed], list[Timed]]
    speedup: Speedup | None
    flags: list[str]


def time_in_turns(
    scripts: Sequence[Script], steps: Sequence[list[Step]], space: Workspace, n_rounds: int, budget: float | None
) -> Timing:
    # While the speed-up's interval contains the budget, up to three times as many rounds are run.
    indices, timing = _steps_to_time(*steps), Timing(([], []), None, [])
    for number in range(1, 3 * n_rounds + 1 if indices else 0):
        for k in turn_order(number - 1):
            timing.runs[k].append(_time_once(scripts[k], steps[k], indices, space, number))
        timing = _timing(*timing.runs)
        if number >= n_rounds and not (budget and timing.speedup and timing.speedup.allows(budget)):
            break
    if timing.speedup and not timing.speedup.allows(1) and len(indices) > 1:
        step_s = [statistics.median(run.step_s for run in runs) for runs in timing.runs]
        timing.flags.extend(where_the_gain_lies(scripts, step_s, len(indices), space))
    return timing


def time_for_baseline(script: Script, steps: list[Step], space: Workspace, n_rounds: int) -> dict[str, Any]:
    indices = _steps_to_time(steps)
    runs = [_time_once(script, steps, indices, space, k + 1) for k in range(n_rounds if indices else 0)]
    return {"hardware": hardware(), "steps": indices, "runs": runs}


def time_against(saved: dict[str, Any], script: Script, steps: list[Step], space: Workspace, n_rounds: int) -> Timing:
    if saved["hardware"] != hardware() or not saved["runs"] or saved["steps"][-1] >= len(steps):
        return Timing(([], []), None, ["The baseline has no times of these steps on this hardware."])
    runs = [_time_once(script, steps, saved["steps"], space, k + 1) for k in range(n_rounds)]
    flag = "A was timed when the baseline was saved, and not in turns with B."
    return _timing([Timed(*run) for run in saved["runs"]], runs, flag)


def _timing(a: list[Timed], b: list[Timed], *flags: str) -> Timing:
    times = [(x.step_s, y.step_s) for x, y in zip(a, b, strict=False)]
    return Timing((a, b), Speedup.of(times, "runs") if len(times) > 1 else None, list(flags))


def _steps_to_time(*sides: list[Step]) -> list[int]:
    """Return the indices of the steps to time, among half of the checked steps."""
    n_checked = min(sum(step.number is not None for step in side) for side in sides)
    n_steps = min(max(n_checked // 2, FEWEST_STEPS), MOST_STEPS, n_checked)
    kept = range(min(WARMUP_STEPS, max(n_steps - 2, 1)), n_steps)
    plain = [k for k in kept if not any(side[k].of("output", "evaluation") for side in sides)]
    return plain if 2 * len(plain) > len(kept) else list(kept)  # Else it belongs to the step, as a teacher's pass does.


def _time_once(script: Script, steps: list[Step], timed: list[int], space: Workspace, number: int) -> Timed:
    # A step lasts from the last backward pass of the one before it to its own last.
    ticks, ranks = [step["n_ticks"] for step in steps], {}
    with Running(
        script, f"Timed run {number} of {script.name}", space, RecorderSettings(n_ticks=ticks[timed[-1]])
    ) as run:
        for rank, record in run.records(n_steps=timed[-1]):
            ranks[rank] = record
            if len(ranks) == record["n_ranks"]:
                break
        else:
            raise run.failure("ended early")
        peak_mb = _peak_mb({rank["pid"] for rank in ranks.values()})
    ends, on_device = ranks[0]["times"], max(rank["peak_device_mb"] for rank in ranks.values())
    step_s = statistics.mean(ends[ticks[k] - 1] - ends[ticks[k - 1] - 1] for k in timed)
    return Timed(step_s, peak_mb, on_device, ranks[0]["device"])


def _peak_mb(pids: set[int]) -> float:
    """Return the ranks' peaks, and what their workers hold for themselves. The ranks all wait meanwhile."""
    total = sum(map(peak_rss_mb, pids))
    for worker in {child for pid in pids for child in psutil.Process(pid).children(recursive=True)}:
        with suppress(psutil.Error):
            total += 0 if worker.pid in pids else worker.memory_full_info().uss / MIB
    return total


def as_run(script: Script, steps: list[Step], timed: list[Timed], error: str | None, folder: Path) -> ScriptRun:
    losses = [step.loss for step in steps if step.number]
    result = Result(
        status="failed" if error else "finished",
        error=error,
        steps=len(losses),
        metrics={},
        data=None,
        checks=None,
        prepare=None,
        overrides=[script.revision] if script.revision else [],
        command_line=["python", "-m", "fastexp.ab", *map(masked, sys.argv[1:])],
        hardware=hardware(),
        n_parameters=int(sum({p: x.n for step in steps for p, x in step.of("update").items()}.values())),
    )
    if timed:
        result["device"] = timed[0].device
        result["peak_rss_mb"] = statistics.median(run.peak_mb for run in timed)
        result["peak_device_mb"] = statistics.median(run.peak_device_mb for run in timed) or None
    curves, times = Curves.of([])._replace(loss=np.array(losses)), np.array([run.step_s for run in timed])
    return ScriptRun(RunFolder(folder / script.name), {"command": masked(script.command)}, result, curves, times)
