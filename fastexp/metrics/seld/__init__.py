"""The scores of DCASE's task on sound event localization and detection."""

import math
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import reduce
from operator import add
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from fastexp.metrics.seld.counting import MAX_ANGLE, Counts, Rules, count
from fastexp.metrics.seld.events import FRAMES_PER_S, Coordinates, DistanceUnit, Events, read_events
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range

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


def _count_scored_frames(reference: Events, prediction: Events, year: str, rules: Rules) -> Counts:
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


def _scores(counts: Counts, classes: Any, year: str, average: Average) -> dict[str, float]:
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
    """The mean of the values that are not NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan
