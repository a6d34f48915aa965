"""Training, scoring and running an encoder of clips."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastexp.datasets.base import BaseTask
from fastexp.datasets.clips.batches import ClipsBatch, Stretches
from fastexp.datasets.clips.columns import ColumnKeys, SpanUnit
from fastexp.datasets.clips.extraction import Extraction, Waveform, extractor_of
from fastexp.datasets.clips.listing import Clip, list_unlabelled, unpacked
from fastexp.datasets.files import optional_path
from fastexp.datasets.parallel import batched
from fastexp.formats.tables import as_text
from fastexp.metrics import pairwise_equal_error_rate, retrieval_scores
from fastexp.metrics.trials import read_trials
from fastexp.protocols import LossMembers, Monitor, Scores, StepOutput
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, to_json
from fastexp.support.terminal import log
from fastexp.support.urls import is_same_file

FRAMES_AT_ONCE, SAMPLES_AT_ONCE, LINES_AT_ONCE = 1 << 15, 1 << 20, 1 << 14
SIGNATURES = {"map@r": "Euclidean, each query without itself, misses first at equal distances"}


class EmbeddedBatch(NamedTuple):
    embeddings: NDArray[np.float32]
    labels: NDArray[np.int64]
    roles: NDArray[np.bool_]


class ClipsTask(BaseTask):
    """Trains an encoder of audio clips, scores it by retrieval and verification, and embeds new clips.

    `model` and `loss` are those of `BaseTask`. The dataset's `info` supplies `features` through `crop_frames`.

    Args:
        features: The extractor's `settings`, from which `predict` rebuilds it.
        mean: (n_mels,) float32 in dB, subtracted from the features.
        std: One value in dB, by which the centred features are divided. For waveforms, they are 0 and 1.
        crop_frames: The longest segment that is encoded at once. A longer clip's segment embeddings are averaged.
        audio_path: For `predict`, the folder that a table's paths are relative to. None tries those near the table.
        skip_bad_clips: Whether `predict` skips missing and corrupt clips, instead of raising an error.
        path_column, span_unit, ignore_columns: For `predict` on a table, as in `ClipsDataset`.
        trials_path: A list of verification trials, for `predict` to score instead of writing embeddings.
    """

    heads = ("embedding",)
    headline_metrics = ("map@r", "cmc@1", "eer")
    monitor = Monitor("map@r", maximize=True)
    couples_rows = True
    facts_of_training = ("mean", "std", "classes", "n_classes")
    eval_batch_size = 32
    mean: Tensor

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        *,
        features: dict[str, Any],
        mean: NDArray[np.float32],
        std: float,
        crop_frames: int,
        audio_path: str | None = None,
        skip_bad_clips: bool = False,
        span_unit: SpanUnit | None = None,
        ignore_columns: Sequence[str] | None = None,
        trials_path: str | None = None,
        path_column: str | None = None,
    ) -> None:
        super().__init__(model, loss)
        self.features = extractor_of(features)
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.std, self.crop_frames = std, crop_frames
        self.audio_path, self.skip_bad_clips = audio_path, skip_bad_clips
        self.trials_path = optional_path(trials_path)
        self._columns = ColumnKeys(
            section="task", path_column=path_column, span_unit=span_unit, ignore_columns=ignore_columns
        )

    def counts(self, batch: ClipsBatch) -> dict[str, int]:
        """Return the loss's denominator, the number of clips."""
        return {"clips": len(batch.labels)}

    def forward(self, batch: ClipsBatch, step: int) -> StepOutput:
        """Return the loss times the number of clips, and the loss's `stats`."""
        loss = self.loss(self._encode(batch.stretches.features, batch.stretches.lengths), batch.labels)
        return StepOutput({"clips": loss.float() * len(batch.labels)}, LossMembers(self.loss).stats or {})

    def infer(self, batch: ClipsBatch) -> EmbeddedBatch:
        """Return the batch's (B, D) embeddings, with its labels and query and gallery flags."""
        return EmbeddedBatch(self._embed(batch.stretches), batch.labels.numpy(force=True), batch.roles)

    def score(self, inferred: Sequence[EmbeddedBatch]) -> Scores:
        """Return the retrieval scores and the equal error rate over a whole split."""
        embeddings, labels, roles = (np.concatenate(parts) for parts in zip(*inferred, strict=True))
        scores = retrieval_scores(embeddings, labels, is_query=roles[:, 0], is_gallery=roles[:, 1], ks=(1, 5))
        if n_lone := scores["lone_queries"]:
            log.warning(
                f"{n_lone:,} of {roles[:, 0].sum():,} queries have no clip of their class to find, and are left out."
            )
        if len(embeddings) > 1 and (embeddings == embeddings[0]).all():
            log.warning(
                f"The model gives all {len(embeddings):,} clips the same embedding, so its scores mean nothing."
            )
        return Scores({**scores, "eer": pairwise_equal_error_rate(embeddings, labels)}, SIGNATURES)

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Embed the clip, folder or table `source`. `output` is an .npz of `paths` and `embeddings`, or a CSV.

        With `trials_path`, `output` gets two names and their cosine for each trial, and the metrics are printed.
        """
        ending = output.suffix.lower()
        if self.trials_path and (output.is_dir() or ending == ".npz"):
            raise InputError(f"--output must be a text file for the scores of trials, not {output}.")
        if not self.trials_path and (output.is_dir() or ending not in (".npz", ".csv", "")):
            raise InputError(f"--output must be a file that ends in .npz or .csv, not {output}.")
        listed = list_unlabelled(source, self._columns, optional_path(self.audio_path))
        for note in listed.notes:
            log.warning(note)
        if self.trials_path:
            self._score_trials(self.trials_path, listed.clips, output, batch_size)
            return
        names, embeddings = self._embed_all(listed.clips, batch_size)
        with atomic_write(output) as file:
            if ending == ".npz":
                np.savez(file, paths=np.array(names), embeddings=embeddings)
            else:
                text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
                writer = csv.writer(text, lineterminator="\n")
                writer.writerow(["path", *(f"e{k}" for k in range(embeddings.shape[1]))])
                writer.writerows([as_text(name), *map(str, row)] for name, row in zip(names, embeddings, strict=True))
                text.detach()
        log.info(f"Wrote {len(names):,} embeddings to {output}")

    def _score_trials(self, path: Path, clips: list[Clip], output: Path, batch_size: int | None) -> None:
        trials = read_trials(path)
        if is_same_file(output, path):
            raise InputError(f"--output {output} would overwrite the list of trials. Choose another path.")
        needed, rows = np.unique(trials.find(list(map(_name, clips))), return_inverse=True)
        names, embeddings = self._embed_all([clips[k] for k in needed], batch_size)
        if len(names) < len(needed):
            raise InputError("Scores without some of the trials would not be comparable. Remove those from the list.")
        scores = trials.cosines(embeddings[rows])
        with atomic_write(output) as file:
            for block in batched(zip(*trials.pairs.T, scores, strict=True), LINES_AT_ONCE):
                file.write("".join(f"{trials.names[a]} {trials.names[b]} {x:.9f}\n" for a, b, x in block).encode())
        log.info(f"Wrote the scores of {len(scores):,} trials among {len(names):,} clips to {output}")
        print(to_json(trials.summary(scores)))

    def _embed_all(self, clips: list[Clip], batch_size: int | None) -> tuple[list[str], NDArray[np.float32]]:
        threads, names, blocks = torch.get_num_threads(), [], []
        with unpacked(clips) as files:
            extraction = Extraction(files, self.features, threads, "task.skip_bad_clips", skip=self.skip_bad_clips)
            for batch in batched(extraction, batch_size or self.eval_batch_size):
                features = [values for _, values in batch]
                names += [_name(clip) for clip, _ in batch]
                stretches = Stretches.of(np.concatenate(features), list(map(len, features)), self.crop_frames)
                blocks.append(self._embed(stretches))
        for note in extraction.notes:
            log.warning(note)
        if not blocks:
            raise InputError("No clip of the input could be read.")
        return names, np.concatenate(blocks)

    def _encode(self, features: Tensor, lengths: Tensor) -> Tensor:
        real = torch.arange(features.shape[1], device=features.device) < lengths[:, None]
        inputs = (features - self.mean) / self.std * real[..., None]
        embeddings: Tensor = self.model(inputs[..., 0] if isinstance(self.features, Waveform) else inputs, lengths)
        return embeddings

    def _embed(self, stretches: Stretches) -> NDArray[np.float32]:
        """Embed each clip as the mean of its segments' embeddings, rescaled to their mean norm."""
        at_once = SAMPLES_AT_ONCE if isinstance(self.features, Waveform) else FRAMES_AT_ONCE
        step, device = max(at_once // stretches.features.shape[1], 1), self.device
        parts = zip(stretches.features.split(step), stretches.lengths.split(step), strict=True)
        encoded = torch.cat(
            [self._encode(part.to(device), lengths.to(device)).float().cpu() for part, lengths in parts]
        )
        clips = encoded.split(stretches.owners.bincount().tolist())
        return torch.stack([F.normalize(clip.mean(0), dim=0) * clip.norm(dim=1).mean() for clip in clips]).numpy()


def _name(clip: Clip) -> str:
    """Return Kaldi's id, or the path, with a media fragment such as #t=1.5,3 or #samples=0,8000 for part of a file."""
    if clip.utterance:
        return clip.utterance
    start, end, in_samples = clip.span
    if in_samples and (start or end):
        return f"{clip.name}#samples={start:.0f}" + (f",{end:.0f}" if end else "")
    return clip.name + (f"#t={start:g}" if start or end else "") + (f",{end:g}" if end else "")
