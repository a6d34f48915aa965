"""Matching one recording's predicted events with its reference, segment by segment and class by class."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.metrics.seld.events import Events

MAX_ANGLE, MAX_RELATIVE_DISTANCE = 20, 1
Integers = NDArray[np.int64]


@dataclass
class Counts:
    """The sums that the scores are computed from. Each array has one entry per class."""

    references: NDArray[np.float64]
    hits: NDArray[np.float64]
    misplaced: NDArray[np.float64]
    false_alarms: NDArray[np.float64]
    misses: NDArray[np.float64]
    angles: NDArray[np.float64]
    """Summed over the matched tracks, which are the hits and the misplaced."""
    relative_distances: NDArray[np.float64]
    right_onscreen: NDArray[np.float64]
    """The matched tracks whose on-screen flags agree, or NaN if one is not known."""
    hits_onscreen: NDArray[np.float64]
    errors: float
    """Substitutions, deletions and insertions, which belong to no class."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class Rules:
    n_classes: int
    segment_frames: int
    judges_distance: bool
    official: bool
    stereo: bool = False


def count(reference: Events, prediction: Events, rules: Rules) -> Counts:
    """Count hits and errors in one recording. A cell is one class in one frame; a block, one class in one segment."""
    n_classes = rules.n_classes
    sides = [side.folded() if rules.stereo else side for side in (reference, prediction)]
    (reference, prediction), cells = _by_cell(sides, rules)
    distinct = np.union1d(*cells)
    starts, sizes = (np.stack([np.searchsorted(side, distinct, end) for side in cells]) for end in ("left", "right"))
    sizes -= starts
    blocks, block_of_cell = np.unique(
        distinct // n_classes // rules.segment_frames * n_classes + distinct % n_classes, return_inverse=True
    )
    expected, predicted = most = np.zeros((2, len(blocks)), np.int64)
    for side in range(2):
        np.maximum.at(most[side], block_of_cell, sizes[side])

    cell, track, partner = _assign(reference, prediction, starts, sizes, rules)
    ours, theirs = prediction.take(partner), reference.take(starts[0, cell] + track)
    tracks, of_match = np.unique(np.stack([block_of_cell[cell], track]), axis=1, return_inverse=True)

    def track_means(values: NDArray[np.float64]) -> Any:
        return np.bincount(of_match.ravel(), values, tracks.shape[1]) / np.bincount(of_match.ravel())

    angles = track_means(_degrees(ours.directions, theirs.directions, rules))
    gaps = 0 * angles
    if rules.judges_distance:
        gaps = track_means(np.abs(ours.distances - theirs.distances) / theirs.distances)
    is_hit = (angles <= MAX_ANGLE) & (gaps <= MAX_RELATIVE_DISTANCE)
    right_onscreen = track_means(1 - np.abs(ours.onscreen - theirs.onscreen))
    by_track = is_hit, ~is_hit, angles, gaps, right_onscreen, is_hit * right_onscreen
    hits, misplaced, *sums = (np.bincount(tracks[0], x, len(blocks)) for x in by_track)

    false_alarms, misses = (predicted - expected).clip(0), (expected - predicted).clip(0)
    never_together = (hits + misplaced == 0) & (expected > 0) & (predicted > 0)
    if rules.official:
        false_alarms[never_together], misses[never_together] = 0, predicted[never_together]
    else:
        false_alarms[never_together], misses[never_together] = predicted[never_together], expected[never_together]
    errors = np.maximum(*(np.bincount(blocks // n_classes, x) for x in (false_alarms + misplaced, misses))).sum()
    by_block = (expected, hits, misplaced, false_alarms, misses, *sums)
    by_class = [np.bincount(blocks % n_classes, x, n_classes).astype(np.float64) for x in by_block]
    values: list[Any] = [*by_class, float(errors)]
    return Counts(*values)


def _by_cell(sides: list[Events], rules: Rules) -> tuple[list[Events], list[Integers]]:
    """Sort events by cell. The official scorers use a row's rank in its cell as its track, so file order matters."""
    ordered = []
    for events in sides:
        ties = () if rules.official else (*events.directions.T, events.sources)
        ordered.append(events.take(np.lexsort((*ties, events.classes, events.frames))))
    return ordered, [events.frames * rules.n_classes + events.classes for events in ordered]


def _assign(reference: Events, prediction: Events, starts: Integers, sizes: Integers, rules: Rules) -> Integers:
    """Match events by angle. Returns (3, matches): the cell, the reference's rank in it, and the prediction's row."""
    from scipy.optimize import linear_sum_assignment  # Imported late, as it takes a third of a second.

    n_pairs = sizes.prod(0)
    simple = np.flatnonzero(n_pairs == 1)
    matches = [np.stack([simple, 0 * simple, starts[1, simple]])]
    for cell in np.flatnonzero(n_pairs > 1):
        a, b = (side.directions[starts[k, cell] :][: sizes[k, cell]] for k, side in enumerate((reference, prediction)))
        tracks, partners = linear_sum_assignment(_degrees(a[:, None], b, rules))
        matches.append(np.stack([0 * tracks + cell, tracks, starts[1, cell] + partners]))
    return np.concatenate(matches, axis=1)


def _degrees(a: NDArray[np.float64], b: NDArray[np.float64], rules: Rules) -> Any:
    """The angles between unit vectors. Stereo's are whole numbers that often tie or equal 20, and so must be exact."""
    if rules.stereo:
        return np.degrees(np.abs(np.arctan2(a[..., 1], a[..., 0]) - np.arctan2(b[..., 1], b[..., 0]))).round(9)
    return np.degrees(np.arccos((a * b).sum(-1).clip(-1, 1)))
