"""The outcome as the report of a sweep, with the two scripts as its runs, and whether it meets its budgets."""

import statistics
import sys
from pathlib import Path

import numpy as np

from fastexp.ab.processes import Script
from fastexp.ab.steps import Step
from fastexp.ab.timing import Timed
from fastexp.report.report import Budget
from fastexp.report.runs import ScriptRun
from fastexp.result import Result
from fastexp.run_folder import Curves, RunFolder
from fastexp.support.machine import hardware
from fastexp.support.secrets import masked
from fastexp.support.timing import Speedup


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


def speed_budget(speedup: Speedup | None, least: float) -> Budget:
    if speedup is None:
        return Budget("min_speedup", least, None, None)
    return Budget("min_speedup", least, speedup.median, None if speedup.allows(least) else speedup.median > least)


def memory_budget(a: ScriptRun, b: ScriptRun, most: float) -> Budget:
    """The host's peak and the GPU's must both meet it."""
    ratio = max((b.peaks_mb[where] / peak for where, peak in a.peaks_mb.items() if where in b.peaks_mb), default=None)
    return Budget("max_memory", most, ratio, None if ratio is None else ratio <= most)
