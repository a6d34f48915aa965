"""A picture of one recording's events."""

import math
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fastexp.metrics.seld.events import FRAMES_PER_S, Events
from fastexp.support.files import atomic_write


def plot_events(path: Path, events: Events, n_frames: int, n_classes: int, title: str) -> None:
    """Class, azimuth, elevation and any distance over time, with a colour for each class."""
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    seconds = (events.frames + 0.5) / FRAMES_PER_S
    colours = colormaps["tab10"](events.classes) if n_classes <= 10 else colormaps["tab20"](events.classes % 20)
    panels = [
        ("class", events.classes, range(0, n_classes, -(-n_classes // 14)), (-0.5, n_classes - 0.5)),
        ("azimuth (°)", events.angles()[:, 0], range(-180, 181, 90), (-185, 185)),
        ("elevation (°)", events.angles()[:, 1], range(-90, 91, 45), (-93, 93)),
    ]
    if farthest := math.ceil(np.nanmax(events.distances, initial=0)):
        panels.append(("distance (m)", events.distances, range(0, farthest + 1, -(-farthest // 6)), (0, farthest)))
    for axes, (label, values, ticks, limits) in zip(figure.subplots(len(panels), sharex=True), panels, strict=True):
        axes.scatter(seconds, values, s=14, c=colours, marker="s", linewidths=0)
        axes.set(ylabel=label, yticks=ticks, ylim=limits, xlim=(0, n_frames / FRAMES_PER_S))
        axes.grid(alpha=0.3)
    figure.axes[-1].set_xlabel("time (s)")
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)
