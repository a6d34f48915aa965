"""The outcome as the report of a sweep, with the two scripts as its runs."""

import statistics
import sys
from pathlib import Path

import numpy as np

from fastexp.ab.checking import Side
from fastexp.ab.processes import Script
from fastexp.ab.timing import Timed
from fastexp.report.report import Pair, Report
from fastexp.report.runs import ScriptRun
from fastexp.report.speedup import speedup_over_runs
from fastexp.report.verdicts import Verdict
from fastexp.result import Result
from fastexp.run_folder import Curves, RunFolder
from fastexp.support.machine import hardware


def as_report(
    scripts: tuple[Script, Script],
    sides: tuple[Side, Side],
    verdict: Verdict,
    rounds: list[tuple[Timed, Timed]],
    folder: Path,
) -> Report:
    a, b = (_as_run(scripts[k], sides[k], [timed[k] for timed in rounds], folder) for k in (0, 1))
    speedup = speedup_over_runs([(first.step_times.mean(), second.step_times.mean()) for first, second in rounds])
    return Report([a, b], [Pair(a, b, verdict, speedup, [])])


def _as_run(script: Script, side: Side, timed: list[Timed], folder: Path) -> ScriptRun:
    result = Result(
        status="failed" if side.error else "finished",
        error=side.error,
        steps=len(side.losses),
        metrics={},
        data=None,
        checks=None,
        prepare=None,
        overrides=[script.revision] if script.revision else [],
        command_line=["python", "-m", "fastexp.ab", *sys.argv[1:]],
        hardware=hardware(),
        n_parameters=side.n_parameters,
    )
    if timed:
        result["device"] = timed[0].device
        result["peak_rss_mb"] = statistics.median(run.peak_mb for run in timed)
        result["peak_device_mb"] = statistics.median(run.peak_device_mb for run in timed) or None
    curves = Curves.of([])._replace(loss=np.array(side.losses))
    times = np.concatenate([np.zeros(0), *(run.step_times for run in timed)])
    return ScriptRun(RunFolder(folder / script.name), {"command": script.command}, result, curves, times)
