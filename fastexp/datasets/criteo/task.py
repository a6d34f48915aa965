"""Training, scoring and running a click model."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fastexp.datasets.criteo.inputs.arrays import ArrayLayout, read_arrays
from fastexp.datasets.criteo.inputs.sources import Source, open_source
from fastexp.datasets.criteo.output import describe_tally
from fastexp.datasets.criteo.rows import FIRST_INDEX, IGNORED, LABEL, Leniency, RawRows, Rows, Tally
from fastexp.datasets.criteo.settings import Encoding
from fastexp.datasets.criteo.split import CriteoBatch
from fastexp.datasets.task import BaseTask
from fastexp.metrics import log_loss, roc_auc
from fastexp.protocols import Monitor, Scores, StepOutput
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log, progress


class CriteoTask(BaseTask):
    """Click-through prediction: trains a model on `CriteoDataset`, and scores it by AUC and log loss.

    Args:
        model: Maps `dense` (B, 13) float32 and `ids` (B, 26) int64 to logits (B,), as `DLRM` does.
        loss: Maps logits (B,) and labels (B,) to their mean loss. None when only predicting.
        table_sizes: The number of rows in each of the 26 embedding tables.
        encoding: The dataset's `info["encoding"]`: the settings with which `predict` encodes raw rows.
        vocabulary: (n_ids,) uint32, the raw ids that have their own index, column after column in index order.
    """

    heads = ("logit",)
    warm_start_facts = ("vocabulary",)
    headline_metrics = ("auc", "log_loss")
    monitor = Monitor("auc", maximize=True)
    sparse_gradients = True
    eval_batch_size = 4096

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        *,
        table_sizes: Sequence[int],
        encoding: dict[str, Any],
        vocabulary: NDArray[np.uint32],
    ) -> None:
        super().__init__(model, loss)
        self.table_sizes = np.array(table_sizes)
        self.encoding = Encoding(**encoding)
        self.vocabulary = vocabulary

    def counts(self, batch: CriteoBatch) -> dict[str, int]:
        """Return the number of rows, B, which is the denominator of the loss."""
        return {"clicks": len(batch.labels)}

    def forward(self, batch: CriteoBatch, step: int) -> StepOutput:
        """Return the loss summed over the batch's rows. `step` is not used."""
        loss = self.loss(self.model(batch.dense, batch.ids), batch.labels)
        return StepOutput({"clicks": loss.float() * len(batch.labels)}, {})

    def infer(self, batch: CriteoBatch) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the logits, (B,) float32, and the labels, (B,) bool."""
        return self.model(batch.dense, batch.ids).float().numpy(force=True), batch.labels.bool().numpy(force=True)

    def score(self, inferred: Sequence[tuple[NDArray[np.float32], NDArray[np.bool_]]]) -> Scores:
        """Return the `auc` and `log_loss` of a split, given what `infer` returned for each of its batches."""
        logits, labels = (np.concatenate(parts) for parts in zip(*inferred, strict=True))
        auc = roc_auc(logits, labels)
        if math.isnan(auc) and labels.min() == labels.max():
            log.warning(f"AUC is undefined, since all {len(labels):,} rows of the split have the same label.")
        elif len(logits) > 1 and logits.min() == logits.max():
            log.warning(
                f"The model gives all {len(logits):,} rows the same probability, so its AUC of 0.5 means nothing."
            )
        return Scores({"auc": auc, "log_loss": log_loss(logits, labels)}, {})

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Write the click probability of each row of a raw file, in order.

        Args:
            source: A click log in any format that `CriteoDataset` reads. Its labels, if any, are ignored.
            output: The CSV file to write, with the single column `probability`.
            batch_size: The most rows in one forward pass. None uses `eval_batch_size`.
        """
        day, tally, size = open_source(source), Tally(), batch_size or self.eval_batch_size
        with atomic_write(output) as file, progress("Scoring rows", None) as advance:
            file.write(b"probability\n")
            for rows in self._encoded(day, tally):
                _, *inputs = CriteoBatch.of(rows)
                for dense, ids in zip(*(tensor.to(self.device).split(size) for tensor in inputs), strict=True):
                    probabilities = self.model(dense, ids).cpu().double().sigmoid().tolist()
                    file.write("".join(f"{probability:.9g}\n" for probability in probabilities).encode())
                advance(len(rows.labels), "")
        for note in describe_tally(day, tally):
            log.warning(note)
        log.info(f"Wrote {tally.rows:,} probabilities to {output}")

    def _encoded(self, day: Source, tally: Tally) -> Iterator[Rows]:
        from fastexp.datasets.criteo.in_numba.encoder import Encoder  # Reference runs must not load numba.

        if day.transformed != (self.encoding.dense_transform is None):
            forms = ["raw", "already transformed"]
            raise InputError(
                f"{day.path} has {forms[day.transformed]} dense values, but the model was trained on files "
                f"with {forms[not day.transformed]} ones."
            )
        whole = Tally()
        if self.encoding.dense_transform == "torchrec":  # This transform needs the file's minimum first.
            for _ in _read(day, whole):
                pass
        columns = np.split(self.vocabulary, (self.table_sizes - FIRST_INDEX).cumsum()[:-1])
        encoder = Encoder(self.encoding, columns if self.encoding.remap else [])
        start = 0
        for raw in _read(day, tally):
            rows = encoder.encode(raw, whole.minimum)
            for row, column in np.argwhere(rows.ids >= self.table_sizes)[:1]:
                raise InputError(
                    f"{day.path}, row {start + row + 1}, C{column + 1}: the id {rows.ids[row, column]} is outside the "
                    "embedding table. The model was trained with dataset.remap=false and no dataset.id_modulus."
                )
            start += len(rows.labels)
            yield rows


def _read(day: Source, tally: Tally) -> Iterator[RawRows]:
    """Parse the file without skipping bad rows, since the predictions must line up with the input."""
    from fastexp.datasets.criteo.in_numba.parser import parse_text

    roles = tuple(IGNORED if role == LABEL else role for role in day.layout.roles)  # Labels may be placeholders.
    day, leniency = replace(day, layout=replace(day.layout, roles=roles)), Leniency()
    if isinstance(day.layout, ArrayLayout):
        yield from read_arrays(day.paths, day.layout, leniency, tally)
        return
    with ThreadPoolExecutor(1) as pool:
        yield from parse_text(day, leniency, tally, pool, ahead=2)
