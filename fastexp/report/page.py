"""A report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from fastexp.report import charts, story, tables
from fastexp.report.report import Report
from fastexp.report.runs import Run
from fastexp.run_folder import STEP_PHASES

OPEN_SECTIONS = 4
"""With more pairs or runs than this, the charts of all but the first failing ones start folded."""
MOST_LINES = 8
"""report.css has as many colours."""


def to_html(report: Report, share: Callable[[str], str]) -> str:
    def shared(value: Any) -> Any:
        return share(value) if type(value) is str else value  # A macro's output is Markup, and has been through this.

    loader = PackageLoader("fastexp.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=shared
    )
    paired = {run for pair in report.pairs for run in (pair.baseline, pair.candidate)}
    pairs = sorted(report.pairs, key=lambda pair: pair.verdict.passed)
    return environment.get_template("report.html").render(
        report=report,
        pairs=pairs,
        lone_runs=[run for run in report.runs if run not in paired and run.n_steps],
        open_sections=OPEN_SECTIONS,
        story=story,
        tables=tables,
        frame={"WIDTH": charts.WIDTH, "HEIGHT": charts.HEIGHT, "LEFT": charts.LEFT, "RIGHT": charts.RIGHT, "BOTTOM": charts.BOTTOM},
        curves=_curves,
        progress=_progress(report),
        speed_scale=_speed_scale(report),
        phases=STEP_PHASES,
        phase_bars=_phase_bars(report),
    )


def _curves(runs: dict[str, Run]) -> list[charts.Chart]:
    losses = {name: (np.arange(1, run.n_steps + 1), run.curves.loss) for name, run in runs.items()}
    found = [charts.line_chart("Loss", "step", losses)]
    if len(runs) == 2:
        n_steps = min(run.n_steps for run in runs.values())
        expected, candidate = (curve[:n_steps] for _, curve in losses.values())
        gaps = np.abs(candidate - expected) / np.abs([expected, candidate]).max(0).clip(np.finfo(np.float32).tiny)
        series = {"difference": (np.arange(1, n_steps + 1), gaps)}
        found.append(charts.line_chart("Relative difference in loss", "step", series, logarithmic=True))
    memory = {name: np.array(run.result.get("rss_mb_by_second") or []).reshape(-1, 2).T for name, run in runs.items()}
    found.append(
        charts.line_chart(
            "Resident memory (MiB)", "seconds", {k: (x, y) for k, (x, y) in memory.items()}, from_zero=True
        )
    )
    return [chart for chart in found if chart]


def _progress(report: Report) -> list[charts.Chart]:
    """Return a chart of each ranking's metric against time, with the first seed of its best few entries."""
    found = []
    for ranking in report.rankings[0]:
        lines = {report.names[runs[0]]: ranking.curves[runs[0]] for runs in ranking.entries[:MOST_LINES]}
        if len(lines) > 1 and (ranking.rivals or any(len(scores) > 1 for _, scores in lines.values())):
            found.append(charts.line_chart(ranking.metric, "seconds of training", lines))
    return [chart for chart in found if chart]


def _speed_scale(report: Report) -> Any:
    """From a speed-up to a percentage of the bar's width, on a log scale with 1 inside it."""
    logs = [math.log(end) for pair in report.pairs if pair.speedup for end in (pair.speedup.low, pair.speedup.high)]
    low, high = min([*logs, 0]) - 0.1, max([*logs, 0]) + 0.1
    return lambda ratio: round(100 * (math.log(ratio) - low) / (high - low), 1)


def _phase_bars(report: Report) -> dict[str, tuple[float, list[float]]]:
    """Each run's milliseconds a step, and its phases as percentages of the slowest run's step."""
    timed = [run for run in report.runs if len(run.phase_times)]
    slowest = max((run.step_s for run in timed), default=1)
    return {
        report.names[run]: (1e3 * run.step_s, (100 * run.phase_times.mean(0) / slowest).round(2).tolist())
        for run in timed
    }
