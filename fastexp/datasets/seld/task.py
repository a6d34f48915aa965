"""Training, scoring and running a model of sound events."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fastexp.features
from fastexp.datasets.base import BaseTask
from fastexp.datasets.files import describe_unused
from fastexp.datasets.parallel import batched
from fastexp.datasets.seld.batches import Scaler, SeldBatch
from fastexp.datasets.seld.predictions import decode, plan_outputs
from fastexp.datasets.seld.recordings import find_sound
from fastexp.datasets.seld.settings import YEARS
from fastexp.datasets.seld.sources import measure, read_features
from fastexp.datasets.windows import new_frames, window_starts
from fastexp.features.extractor import Floats
from fastexp.losses import SedDoaLoss
from fastexp.metrics.seld import seld_scores
from fastexp.metrics.seld.events import CARTESIAN, LAYOUTS, Events, write_events
from fastexp.protocols import Monitor, Scores, StepOutput
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range
from fastexp.support.outputs import replacing
from fastexp.support.terminal import log, progress

LABELS_PER_BATCH = 320


class Detected(NamedTuple):
    clip: int
    references: Events
    predictions: Events


class SeldTask(BaseTask):
    """Trains, scores and runs a model for sound event localization and detection.

    `model` and `loss` are those of `BaseTask`. The dataset's `info` supplies `features` through `axes`.

    Args:
        head: The loss's output format, which selects targets and decoding: "multi_accdoa", "accdoa" or "sed_doa".
        features: The feature extractor's `settings`, from which `predict` rebuilds it.
        mean, std: (channels, columns) float32 statistics that standardise the leading feature channels.
        n_classes: The number of sound classes.
        frames_per_label: The number of feature frames in a 100 ms label frame.
        eval_window: The length of an evaluation window, in label frames.
        score_version: The version of the DCASE score that belongs to the data's year.
        axes: What the model predicts for each source: x, y and z; those and "distance"; or x, y and "distance".
        threshold: The detection threshold. None is a probability of 0.3 for "sed_doa", and otherwise a norm of 0.5.
        version: 2021, 2023, 2024 or 2025, to override `score_version`.
        official: Whether the main scores have the official scorers' faults, as those under `official/` always do.
        plot: Whether `predict` also writes a PNG of each recording's events.
        scorer: The DCASE year whose official scorer is to read `predict`'s files. None is the data's year if the model
            predicts distances, and otherwise writes frame,class,source,azimuth,elevation.
        labelled_classes: From the dataset's `info`, if its labels skip some numbers. Those count only if predicted.
    """

    heads = ("multi_accdoa", "accdoa", "sed_doa")
    facts_of_training = ("mean", "std")
    headline_metrics: Sequence[str] = (
        "seld_score",
        "error_rate",
        "f_score",
        "localization_error",
        "localization_recall",
    )
    monitor = Monitor("seld_score", maximize=False)

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        *,
        head: str,
        features: dict[str, Any],
        mean: Floats,
        std: Floats,
        n_classes: int,
        frames_per_label: int,
        eval_window: int,
        score_version: str,
        axes: Sequence[str] = CARTESIAN,
        threshold: float | None = None,
        version: Literal[2021, 2023, 2024, 2025, "2021", "2023", "2024", "2025"] | None = None,
        official: bool = False,
        plot: bool = False,
        scorer: int | None = None,
        labelled_classes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model, loss)
        check_range("threshold", threshold, above=0, below=1)
        self.head, self.n_classes, self.threshold, self.plot = head, n_classes, threshold, plot
        arguments = dict(features)
        self.extractor = getattr(fastexp.features, arguments.pop("name"))(**arguments)
        self.scaler, self.frames_per_label, self.eval_window = Scaler(mean, std), frames_per_label, eval_window
        self.eval_batch_size = max(LABELS_PER_BATCH // eval_window, 1)
        self.version, self.official = int(version or score_version), official
        self.labelled_classes = range(n_classes) if labelled_classes is None else labelled_classes
        self.axes, self.scorer = axes, scorer or (int(score_version) if "distance" in axes else None)
        if scorer is not None:
            check_choice("scorer", str(scorer), list(map(str, YEARS)))
        for key, year in {"version": self.version, "scorer": self.scorer}.items():
            if year and (lacking := [axis for axis in YEARS[year].axes if axis not in axes]):
                raise ArgumentError(f"{key} {year} needs {lacking[0]}, which only a model of another dataset.year has.")
        if "distance" in axes and head == "sed_doa":
            raise InputError("loss=sed_doa has no term for distances. Use loss=adpit or loss=accdoa.")
        if "distance" in YEARS[self.version].axes:  # The challenge then ranks by F.
            self.headline_metrics = ("f_score", "localization_error", "relative_distance_error")
            self.monitor = Monitor("f_score", maximize=True)

    def counts(self, batch: SeldBatch) -> dict[str, int]:
        """Return the loss's denominators: all (frame, class) cells and, for `SedDoaLoss`, the active ones."""
        active = batch.single[:, :, 0]
        return {"cells": active.numel(), **({"active": int(active.sum())} if isinstance(self.loss, SedDoaLoss) else {})}

    def forward(self, batch: SeldBatch, step: int) -> StepOutput:
        """Return the batch's summed loss terms, under the same keys as `counts`."""
        output = self.model(batch.features)
        single = (batch.single[:, :, 1:] if self.head == "accdoa" else batch.single).flatten(2)
        if isinstance(self.loss, SedDoaLoss):  # Its terms have different denominators.
            return StepOutput(dict(zip(("cells", "active"), self.loss.weighted_sums(output, single), strict=True)), {})
        loss = self.loss(output, batch.tracks if self.head == "multi_accdoa" else single)
        return StepOutput({"cells": loss.float() * batch.single[:, :, 0].numel()}, {})

    def infer(self, batch: SeldBatch) -> list[Detected]:
        """Return the reference and predicted events of each window in the batch."""
        outputs = self.model(batch.features)
        return [
            Detected(tile.clip, tile.references, self._decode(output, tile.start, *tile.new_frames))
            for tile, output in zip(batch.tiles, outputs, strict=True)
        ]

    def score(self, inferred: Sequence[list[Detected]]) -> Scores:
        """Join the windows of each recording, and return the DCASE scores."""
        clips = [list(tiles) for _, tiles in groupby((tile for batch in inferred for tile in batch), lambda t: t.clip)]
        references = [Events.joined([tile.references for tile in tiles]) for tiles in clips]
        predictions = [Events.joined([tile.predictions for tile in tiles]) for tiles in clips]
        classes = np.union1d(self.labelled_classes, Events.joined(predictions).classes)
        sides = (
            [x._replace(classes=classes.searchsorted(x.classes)) for x in side] for side in (references, predictions)
        )
        scores = seld_scores(*sides, n_classes=len(classes), version=self.version, official=self.official)
        if math.isnan(scores.get("error_rate", 0)):
            log.warning(
                "The error rate and the SELD score are undefined, since the split has no labelled event to score."
            )
        values = {name: value for name, value in scores.items() if "onscreen" not in name}  # That takes video.
        return Scores(values, {self.monitor.metric: scores.signature})

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Write a DCASE CSV to `output` for the recording `source`, or for each recording below that folder."""
        recordings = find_sound(source, self.extractor.audio_format)
        files = plan_outputs(source, recordings, output, plots=self.plot)
        for note in describe_unused(source, [*recordings, *files]):
            log.warning(note)
        extents = [measure(path, self.extractor) for path in recordings]
        for rate in {extent.rate for extent in extents} - {None, self.extractor.sample_rate}:
            log.warning(f"Recordings at {rate} Hz are resampled to {self.extractor.sample_rate} Hz.")
        with progress("Predicting", len(recordings)) as advance:
            for path, (n_labels, _), file in zip(recordings, extents, files, strict=True):
                events = Events.joined(list(self._detect(path, n_labels, batch_size or self.eval_batch_size)))
                with replacing(file, list_in_cache=self.scorer is not None):  # A scorer reads every file in the folder.
                    write_events(file, events, YEARS[self.scorer].scored_columns if self.scorer else LAYOUTS[5])
                if self.plot:
                    from fastexp.datasets.seld.predictions import plot_events  # matplotlib is slow to import.

                    with replacing(picture := file.with_suffix(".png")):
                        plot_events(picture, events, n_labels, self.n_classes, title=path.name)
                advance(1, path.name)
        log.info(f"Wrote the events of {len(files):,} recording(s) to {output}")

    def _detect(self, path: Path, n_labels: int, batch_size: int) -> Iterator[Events]:
        for batch in batched(self._windows(path, n_labels), batch_size):
            starts, features = zip(*batch, strict=True)
            outputs = self.model(torch.from_numpy(np.stack(features)).to(self.device))
            for start, output in zip(starts, outputs, strict=True):
                yield self._decode(output, start, *new_frames(start, self.eval_window, n_labels))

    def _windows(self, path: Path, n_labels: int) -> Iterator[tuple[int, Floats]]:
        """Yield the start and standardised features of each evaluation window, extracting them block by block."""
        blocks, length = read_features(path, self.extractor), self.eval_window * self.frames_per_label
        held, first_held = next(blocks), 0
        for start in window_starts(n_labels, self.eval_window, self.eval_window).tolist():
            parts, first_held = [held[:, start * self.frames_per_label - first_held :]], start * self.frames_per_label
            while sum(part.shape[1] for part in parts) < length and (block := next(blocks, None)) is not None:
                parts.append(block)
            held = np.concatenate(parts, axis=1)
            self.scaler.apply(window := held[:, :length].copy())
            yield start, np.pad(window, [(0, 0), (0, length - window.shape[1]), (0, 0)])

    def _decode(self, output: Tensor, start: int, first: int, end: int) -> Events:
        values = output[first:end].float().numpy(force=True)
        events = decode(values, self.head, self.n_classes, self.threshold, self.axes)
        return events._replace(frames=events.frames + start + first)
