"""Predictions: decoding a model's output into events, where they are written, and a picture of them."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fastexp.metrics.seld.events import CARTESIAN, FRAMES_PER_S, Events
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write
from fastexp.support.outputs import refuse_foreign
from fastexp.support.urls import is_url

# Decoding a model's output into events.

THRESHOLDS = {"multi_accdoa": 0.5, "accdoa": 0.5, "sed_doa": 0.3}
SAME_SOURCE_WITHIN_DEGREES = 15


def decode(
    output: NDArray[np.float32],
    head: str,
    n_classes: int,
    threshold: float | None = None,
    axes: Sequence[str] = CARTESIAN,
) -> Events:
    """Decode (frames, values) outputs. `threshold` is a probability for "sed_doa", and otherwise a vector norm."""
    threshold = THRESHOLDS[head] if threshold is None else threshold
    values = output.astype(np.float64).reshape(len(output), -1, n_classes).transpose(0, 2, 1)
    if head == "sed_doa":
        tracks, active = _widened(values[:, :, None, 1:], axes), values[:, :, :1] >= np.log(threshold / (1 - threshold))
    else:
        tracks = _widened(values.reshape(len(output), n_classes, -1, len(axes)), axes)
        active = np.linalg.norm(tracks[..., :3], axis=3) > threshold
    if head == "multi_accdoa":
        tracks, active = _merge_close_tracks(tracks, active)
    frames, classes, _ = active.nonzero()
    return Events.of(frames, classes, tracks[active, :3], active.cumsum(2)[active] - 1, tracks[active, 3])


def _widened(tracks: NDArray[np.float64], axes: Sequence[str]) -> NDArray[np.float64]:
    """To x, y, z and distance. Where the model has none, z is 0 and the distance NaN."""
    given = dict(zip(axes, np.moveaxis(tracks, -1, 0), strict=True))
    zeros = np.zeros(tracks.shape[:-1])
    return np.stack([given["x"], given["y"], given.get("z", zeros), given.get("distance", zeros + np.nan).clip(0)], -1)


def _merge_close_tracks(tracks: NDArray[np.float64], active: NDArray[np.bool_]) -> tuple[np.ndarray, np.ndarray]:
    """Deactivate the tracks that point in about the same direction, and put their mean in a fourth track."""
    units = tracks[..., :3] / np.linalg.norm(tracks[..., :3], axis=3, keepdims=True).clip(1e-30)
    cosines = (units * np.roll(units, 1, 2)).sum(3)
    close_to_previous = active & np.roll(active, 1, 2) & (cosines > np.cos(np.radians(SAME_SOURCE_WITHIN_DEGREES)))
    merged = close_to_previous | np.roll(close_to_previous, -1, 2)
    total = (tracks * merged[..., None]).sum(2, keepdims=True)
    total[..., 3] /= merged.sum(2, keepdims=True).clip(1)  # A direction's length does not matter.
    return np.concatenate([tracks, total], 2), np.concatenate([active & ~merged, merged.any(2, keepdims=True)], 2)


# Output paths for predictions, which look like label files and so must never overwrite or mix with them.


def plan_outputs(source: Path, recordings: list[Path], output: Path, *, plots: bool = False) -> list[Path]:
    """Return a CSV path for each recording, named after it. Subfolders are kept only if names would collide."""
    if output.suffix.lower() == ".csv" and not output.is_dir():
        if len(recordings) > 1:
            raise InputError(f"--output must be a folder, since {source} holds {len(recordings):,} recordings.")
        files = [output]
    elif len({path.stem.lower() for path in recordings}) == len(recordings):
        files = [output / f"{path.stem}.csv" for path in recordings]
    else:
        files = [output / path.relative_to(source).with_suffix(".csv") for path in recordings]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise InputError(f"Several recordings in {source} differ only in extension, and would share {repeated[0]}.")

    is_inside = not is_url(source) and source.is_dir() and output.resolve().is_relative_to(source.resolve())
    if is_inside or {file.resolve() for file in files} & {path.with_suffix(".csv").resolve() for path in recordings}:
        raise InputError(f"--output {output} lies among the recordings or their labels. Choose a folder of its own.")
    refuse_foreign([*files, *(file.with_suffix(".png") for file in files if plots)])
    return files


# A picture of one recording's events.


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
