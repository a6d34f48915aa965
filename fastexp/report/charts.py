"""The geometry of the page's line charts. The template draws them as SVG, so they take the page's colours."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
    """None if there is nothing to draw. A long line shows its stretches' means, or on a log scale their maxima."""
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
    """About five round numbers that enclose the range."""
    wanted = max((high - low) / 5, abs(high) * 1e-4, 1.0 if whole else 1e-12)
    power = 10.0 ** math.floor(math.log10(wanted))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1, dtype=np.float64)
