"""The scores of DCASE's task on sound event localization and detection."""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import add
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.metrics.seld.events import FRAMES_PER_S, Coordinates, DistanceUnit, Events, read_events
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range

# Matching one recording's predicted events with its reference, segment by segment and class by class.

MAX_ANGLE, MAX_RELATIVE_DISTANCE = 20, 1
Integers = NDArray[np.int64]


@dataclass
class EventCounts:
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

    def __add__(self, other: "EventCounts") -> "EventCounts":
        return EventCounts(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class Rules:
    n_classes: int
    segment_frames: int
    judges_distance: bool
    official: bool
    stereo: bool = False


def count(reference: Events, prediction: Events, rules: Rules) -> EventCounts:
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
    return EventCounts(*values)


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
    """Return the angles between unit vectors."""
    # Stereo's are whole numbers that often tie or equal 20, and so must be exact.
    if rules.stereo:
        return np.degrees(np.abs(np.arctan2(a[..., 1], a[..., 0]) - np.arctan2(b[..., 1], b[..., 0]))).round(9)
    return np.degrees(np.arccos((a * b).sum(-1).clip(-1, 1)))


Version = Literal["2021", "2023", "2024", "2025"]
Average = Literal["macro", "micro"]
Source = str | PathLike[str] | Events
FRAMES_IN_2021 = 600
WITH_DISTANCE = ("2024", "2025")


class SeldScores(dict[str, float]):
    """A dict of scores, with the `version` and `signature` of the variant that was computed."""

    def __init__(self, scores: dict[str, float], version: str, signature: str) -> None:
        super().__init__(scores)
        self.version, self.signature = version, signature

    def __repr__(self) -> str:
        return f"{self.signature}: {super().__repr__()}"


def seld_scores(
    references: Sequence[Source],
    predictions: Sequence[Source],
    *,
    n_classes: int,
    version: Version | int = "2023",
    average: Average | None = None,
    official: bool = False,
    coordinates: Coordinates = "auto",
    distance_unit: DistanceUnit | None = None,
) -> SeldScores:
    """Score predicted sound events and their directions against the references, as the DCASE challenge does.

    Args:
        references: A CSV file of labels for each recording, with rows such as frame,class,source,azimuth,elevation.
        predictions: A CSV file of predictions for each recording, in the same order.
        n_classes: The number of sound classes.
        version: The challenge year: "2021", "2023" (the same as 2022), "2024", which needs a column of distances, or
            "2025", for stereo files with the header frame,class,source,azimuth,distance,onscreen.
        average: "micro" sums the counts over classes. "macro" averages the classes' scores, and an absent class gets
            the worst score. None is "micro" for 2021, and otherwise "macro".
        official: Whether the main scores reproduce the official scorers' faults. With False, the order of rows
            does not matter, events that never overlap in a segment count as a miss and a false alarm, and frames after
            the last reference event are scored too.
        coordinates: Whether six-column files are "polar" or "cartesian". "auto" infers it from their values.
        distance_unit: That of the references: "m", "cm" or "mm". None is cm beside an azimuth, and m beside x, y and z.

    Returns:
        A dict of `seld_score` (lower is better), `error_rate`, `f_score`, `localization_error` in degrees,
        `localization_recall` and, from 2024, `relative_distance_error`. 2025 has neither of the first two, and adds
        `onscreen_accuracy` and `f_score_onscreen` where flags were given. Each is repeated with the prefix `present/`,
        over only the classes in the references, and with `official/`, as the official scorer gives it. The dict's
        `signature` attribute names the variant.
    """
    year = "2023" if str(version) == "2022" else str(version)
    check_choice("version", year, get_args(Version))
    check_range("n_classes", n_classes, at_least=1)
    average = average or ("micro" if year == "2021" else "macro")
    check_choice("average", average, get_args(Average))
    for name, files in [("references", references), ("predictions", predictions)]:
        if isinstance(files, str | Events) or not isinstance(files, Sized) or not len(files):
            raise ArgumentError(f"{name} must be a list of CSV files, one for each recording.")
    if len(references) != len(predictions):
        raise ArgumentError(f"predictions has {len(predictions)} files for {len(references)} references.")

    by_frame = year in WITH_DISTANCE
    rules = Rules(n_classes, 1 if by_frame else FRAMES_PER_S, by_frame, official, stereo=year == "2025")
    pairs = [
        (_load(expected, rules, coordinates, distance_unit, True), _load(found, rules, coordinates, None, False))
        for expected, found in zip(references, predictions, strict=True)
    ]
    counts = {
        faulty: reduce(add, (_count_scored_frames(*pair, year, replace(rules, official=faulty)) for pair in pairs))
        for faulty in {official, True}
    }
    every, present = np.ones(n_classes, bool), counts[official].references > 0
    variants = {
        "": (counts[official], every),
        "present/": (counts[official], present),
        "official/": (counts[True], every),
    }
    scores = {
        f"{prefix}{name}": value
        for prefix, (own, classes) in variants.items()
        for name, value in _scores(own, classes, year, average).items()
    }
    signature = (
        f"DCASE {year}, {'official' if official else 'corrected'}, {average} over {n_classes} classes, {MAX_ANGLE}°"
    )
    return SeldScores(scores, year, signature)


def _load(
    source: Source, rules: Rules, coordinates: Coordinates, unit: DistanceUnit | None, is_reference: bool
) -> Events:
    if isinstance(source, Events):
        return source
    if not Path(source).is_file():
        raise InputError(f"There is no file {source}. For a recording with no events, give an empty one.")
    checks = is_reference and rules.judges_distance
    events = read_events(
        Path(source), rules.n_classes, coordinates, stereo=rules.stereo, distance_unit=unit, checks_distances=checks
    )
    if rules.judges_distance and np.isnan(events.distances).any():
        raise InputError(f"{source} has no column of distances, which the 2024 score needs. Use version 2023.")
    return events


def _count_scored_frames(reference: Events, prediction: Events, year: str, rules: Rules) -> EventCounts:
    if rules.judges_distance and (reference.distances <= 0).any():
        raise InputError(
            f"A reference has no distance above 0 in frame {reference.frames[reference.distances.argmin()]}."
        )
    if rules.official and (len(reference.frames) or rules.stereo):  # The others fail on an empty reference.
        last = int(reference.frames.max(initial=0))
        n_frames = max(FRAMES_IN_2021, last + 1) if year == "2021" else last
        end = math.ceil(n_frames / rules.segment_frames) * rules.segment_frames
        reference, prediction = (events.take(events.frames < end) for events in (reference, prediction))
    return count(reference, prediction, rules)


def _scores(counts: EventCounts, classes: Any, year: str, average: Average) -> dict[str, float]:
    outcomes = counts.hits, counts.misplaced, counts.false_alarms, counts.misses
    sums = counts.angles, counts.relative_distances, counts.right_onscreen, counts.hits_onscreen
    table = np.stack([*outcomes, *sums])[:, classes]
    if average == "micro":
        table = table.sum(1, keepdims=True)
    hits, misplaced, false_alarms, misses, angles, distances, right_onscreen, hits_onscreen = table
    matched = hits + misplaced
    unmatched_angle = math.nan if year in WITH_DISTANCE else 180
    f_scores = _ratio(hits, hits + misplaced * (0.5 if year == "2021" else 1) + (false_alarms + misses) / 2, 0)
    angles, recalls = _ratio(angles, matched, unmatched_angle), _ratio(matched, matched + misses, 0)
    error_rate = float(_ratio(counts.errors, counts.references.sum(), math.nan))
    scores = {
        "error_rate": error_rate,
        "f_score": _mean(f_scores),
        "localization_error": _mean(angles),
        "localization_recall": _mean(recalls),
    }
    if year not in WITH_DISTANCE:
        return {"seld_score": (error_rate + _mean(2 - f_scores + angles / 180 - recalls)) / 4, **scores}
    distances = _ratio(distances, matched, math.nan)
    if year == "2025":
        del scores["error_rate"]
        scores["relative_distance_error"] = _mean(distances)
        if not np.isnan(counts.right_onscreen).any():
            scores["onscreen_accuracy"] = _mean(_ratio(right_onscreen, matched, math.nan))
            scores["f_score_onscreen"] = _mean(_ratio(hits_onscreen, matched + (false_alarms + misses) / 2, 0))
        return scores
    by_class = np.nanmean([1 - f_scores, angles / 180, distances], axis=0)
    return {"seld_score": _mean(by_class), **scores, "relative_distance_error": _mean(distances)}


def _ratio(parts: Any, wholes: Any, otherwise: float) -> Any:
    return np.divide(parts, wholes, out=np.full(np.shape(parts), otherwise, np.float64), where=wholes > 0)


def _mean(values: Any) -> float:
    """Return the mean of the values that are not NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan
