"""A report as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike, NDArray

from fastexp.report import story, tables
from fastexp.runs.comparison import Report
from fastexp.runs.folder import STEP_PHASES
from fastexp.runs.reading import Run

# The geometry of the page's line charts. The template draws them as SVG, so they take the page's colours.

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 190, 52, 14, 10, 34
MAX_POINTS = 150


class Chart(NamedTuple):
    title: str
    x_label: str
    lines: dict[str, str]
    """SVG points, by the line's name."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    logarithmic: bool = False,
    from_zero: bool = False,
) -> Chart | None:
    """Lay out a chart, or return None if there is nothing to draw."""
    # A long line shows its stretches' means, or on a log scale their maxima.
    points = {name: _thinned(np.array(xy, np.float64), logarithmic) for name, xy in series.items()}
    if not (points := {name: xy for name, xy in points.items() if xy.size}):
        return None
    xs, ys = np.concatenate(list(points.values()), axis=1)
    x_ticks = _ticks(0, xs.max(), whole=x_label == "step")
    y_ticks = _ticks(0 if from_zero else ys.min(), ys.max(), whole=logarithmic)

    def across(x: ArrayLike) -> Any:
        return np.interp(np.asarray(x), x_ticks[[0, -1]], [LEFT, WIDTH - RIGHT]).round(1)

    def up(y: ArrayLike) -> Any:
        return np.interp(np.asarray(y), y_ticks[[0, -1]], [HEIGHT - BOTTOM, TOP]).round(1)

    lines = {
        name: " ".join(f"{a:g},{b:g}" for a, b in zip(across(x), up(y), strict=True)) for name, (x, y) in points.items()
    }
    y_labels = [f"1e{tick:.0f}" if logarithmic else f"{tick + 0:,g}" for tick in y_ticks]
    x_labels = [f"{tick:,g}" for tick in x_ticks]
    return Chart(
        title,
        x_label,
        lines,
        [*zip(across(x_ticks), x_labels, strict=True)],
        [*zip(up(y_ticks), y_labels, strict=True)],
    )


def _thinned(xy: NDArray[np.float64], logarithmic: bool) -> NDArray[np.float64]:
    xy = xy[:, np.isfinite(xy).all(0) & ((xy[1] > 0) | (not logarithmic))]
    if not xy.size:
        return xy
    stretches = np.array_split(xy, min(xy.shape[1], MAX_POINTS), axis=1)
    thinned = np.array([(x.mean(), math.log10(y.max()) if logarithmic else y.mean()) for x, y in stretches]).T
    return thinned.repeat(2, 1) if len(stretches) == 1 else thinned  # A line of one point would not be drawn.


def _ticks(low: float, high: float, *, whole: bool) -> NDArray[np.float64]:
    """Return about five round numbers that enclose the range."""
    from matplotlib.ticker import MaxNLocator  # Most commands draw nothing.

    high = max(high, low + max(abs(high) * 1e-4, 1.0 if whole else 1e-12))
    return np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high), np.float64)


OPEN_SECTIONS = 4
"""With more pairs or runs than this, the charts of all but the first failing ones start folded."""
MOST_LINES = 8
"""report.css has as many colours."""


def render(template: str, share: Callable[[str], str], **names: Any) -> str:
    def shared(value: Any) -> Any:
        return share(value) if type(value) is str else value  # A macro's output is Markup, and has been through this.

    loader = PackageLoader("fastexp.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=shared
    )
    frame = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM}
    return environment.get_template(template).render(frame=frame, **names)


def to_html(report: Report, share: Callable[[str], str]) -> str:
    paired = {run for pair in report.pairs for run in (pair.baseline, pair.candidate)}
    pairs = sorted(report.pairs, key=lambda pair: pair.verdict.passed)
    return render(
        "report.html",
        share,
        report=report,
        pairs=pairs,
        lone_runs=[run for run in report.runs if run not in paired and run.n_steps],
        open_sections=OPEN_SECTIONS,
        story=story,
        tables=tables,
        curves=_curves,
        progress=_progress(report),
        speed_scale=_speed_scale(report),
        phases=STEP_PHASES,
        phase_bars=_phase_bars(report),
    )


def _curves(runs: dict[str, Run]) -> list[Chart]:
    losses = {name: (np.arange(1, run.n_steps + 1), run.curves.loss) for name, run in runs.items()}
    found = [line_chart("Loss", "step", losses)]
    if len(runs) == 2:
        n_steps = min(run.n_steps for run in runs.values())
        expected, candidate = (curve[:n_steps] for _, curve in losses.values())
        gaps = np.abs(candidate - expected) / np.abs([expected, candidate]).max(0).clip(np.finfo(np.float32).tiny)
        series = {"difference": (np.arange(1, n_steps + 1), gaps)}
        found.append(line_chart("Relative difference in loss", "step", series, logarithmic=True))
    memory = {name: np.array(run.result.get("rss_mb_by_second") or []).reshape(-1, 2).T for name, run in runs.items()}
    found.append(
        line_chart("Resident memory (MiB)", "seconds", {k: (x, y) for k, (x, y) in memory.items()}, from_zero=True)
    )
    return [chart for chart in found if chart]


def _progress(report: Report) -> list[Chart]:
    """Return a chart of each ranking's metric against time, with the first seed of its best few entries."""
    found = []
    for ranking in report.rankings[0]:
        lines = {report.names[runs[0]]: ranking.curves[runs[0]] for runs in ranking.entries[:MOST_LINES]}
        if len(lines) > 1 and (ranking.rivals or any(len(scores) > 1 for _, scores in lines.values())):
            found.append(line_chart(ranking.metric, "seconds of training", lines))
    return [chart for chart in found if chart]


def _speed_scale(report: Report) -> Any:
    """Return a map from a speed-up to a percentage of the bar's width, on a log scale with 1 inside it."""
    logs = [math.log(end) for pair in report.pairs if pair.speedup for end in (pair.speedup.low, pair.speedup.high)]
    low, high = min([*logs, 0]) - 0.1, max([*logs, 0]) + 0.1
    return lambda ratio: round(100 * (math.log(ratio) - low) / (high - low), 1)


def _phase_bars(report: Report) -> dict[str, tuple[float, list[float]]]:
    """Return each run's milliseconds a step, and its phases as percentages of the slowest run's step."""
    timed = [run for run in report.runs if len(run.phase_times)]
    slowest = max((run.step_s for run in timed), default=1)
    return {
        report.names[run]: (1e3 * run.step_s, (100 * run.phase_times.mean(0) / slowest).round(2).tolist())
        for run in timed
    }
