"""Training, scoring and running a click model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fastexp.datasets.base import BaseTask
from fastexp.datasets.click_logs.batches import CriteoBatch
from fastexp.datasets.click_logs.settings import Encoding, Tally
from fastexp.datasets.click_logs.sources import open_source
from fastexp.metrics import log_loss, roc_auc
from fastexp.protocols import Monitor, Scores, StepOutput
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log, progress


class CriteoTask(BaseTask):
    """Click-through prediction: trains a model on `CriteoDataset`, and scores it by AUC and log loss.

    Args:
        model: Maps `dense` (B, n_dense) float32 and `ids` (B, n_ids) int64 to logits (B,), as `DLRM` does.
            With multi-hot columns, it also receives `bag_sizes`, as `DLRM.forward` describes.
        loss: Maps logits (B,) and labels (B,) to their mean loss. None when only predicting.
        table_sizes: The number of rows in each embedding table.
        encoding: The dataset's `info["encoding"]`: the settings with which `predict` encodes raw rows.
        vocabulary: The dataset's `info["vocabulary"]`: the raw ids that have their own index, column after column.
        bag_sizes: With multi-hot columns, the slots of each column in a batch's `ids`.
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
        vocabulary: NDArray[Any],
        bag_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__(model, loss)
        self.table_sizes = np.array(table_sizes, np.int64)
        self.encoding = Encoding.from_json(encoding)
        self.vocabulary, self.bag_sizes = vocabulary, tuple(bag_sizes)

    def _logits(self, dense: Tensor, ids: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        logits: Tensor = self.model(dense, ids, bag_sizes) if bag_sizes else self.model(dense, ids)
        return logits

    def counts(self, batch: CriteoBatch) -> dict[str, int]:
        """Return the number of rows, B, which is the denominator of the loss."""
        return {"clicks": len(batch.labels)}

    def forward(self, batch: CriteoBatch, step: int) -> StepOutput:
        """Return the loss summed over the batch's rows. `step` is not used."""
        loss = self.loss(self._logits(batch.dense, batch.ids, self.bag_sizes), batch.labels)
        return StepOutput({"clicks": loss.float() * len(batch.labels)}, {})

    def infer(self, batch: CriteoBatch) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the logits, (B,) float32, and the labels, (B,) bool."""
        logits = self._logits(batch.dense, batch.ids, self.bag_sizes)
        return logits.float().numpy(force=True), batch.labels.bool().numpy(force=True)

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
        from fastexp.datasets.click_logs.in_numba.encoder import encode_file  # Reference runs must not load numba.

        day, tally, size = open_source(source, self.encoding.columns), Tally(), batch_size or self.eval_batch_size
        if day.has_bags != bool(self.bag_sizes):
            kinds = ["one id in each column", "multi-hot ids"]
            raise InputError(
                f"{source} has {kinds[day.has_bags]}, but the model was trained on {kinds[not day.has_bags]}."
            )
        with atomic_write(output) as file, progress("Scoring rows", None) as advance:
            file.write(b"probability\n")
            for rows, bag_sizes in encode_file(day, self.encoding, self.vocabulary, self.table_sizes, tally):
                _, *inputs = CriteoBatch.of(rows, has_bags=day.has_bags)
                for dense, ids in zip(*(tensor.to(self.device).split(size) for tensor in inputs), strict=True):
                    probabilities = self._logits(dense, ids, bag_sizes).cpu().double().sigmoid().tolist()
                    file.write("".join(f"{probability:.9g}\n" for probability in probabilities).encode())
                advance(len(rows.labels), "")
        for note in tally.notes(source.name):
            log.warning(note)
        log.info(f"Wrote {tally.rows:,} probabilities to {output}")
