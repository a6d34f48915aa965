"""The task of `dataset=torch`: a model, a loss, and metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastexp.datasets.base import BaseTask
from fastexp.datasets.from_torch.calls import Caller, check_output, describe, predictions_in, write_outputs
from fastexp.datasets.from_torch.items import Batch, Items, seeds_of
from fastexp.datasets.from_torch.scoring import (
    RETRIEVAL,
    Average,
    Cut,
    Distance,
    Mean,
    check_metrics,
    find_distance,
    find_mean,
    other_predictions,
    score_metric,
    score_retrieval,
)
from fastexp.losses import LossFromModel
from fastexp.parity.arithmetic import eager
from fastexp.parity.sides import Snapshot
from fastexp.protocols import Monitor, Scores, StepOutput
from fastexp.support.devices import moved
from fastexp.support.errors import ArgumentError, InputError, check_range, listing
from fastexp.support.terminal import log, progress
from fastexp.support.trees import map_leaves

PROBED_ROWS, PREDICTED_ROWS = 16, 64
METRIC_LEARNING = ("fastexp.losses.triplet", "fastexp.losses.supcon", "pytorch_metric_learning", "oml")


class Inferred(NamedTuple):
    loss: float
    weight: float
    hits: tuple[int, int] | None
    """The class labels that were predicted rightly, and all of them."""
    kept: tuple[Any, Any] | None
    """The predictions and the target, if there are metrics that need them."""


class _Latest:
    """The predictions and targets that were scored last. As a plain attribute, they would go into checkpoints."""

    batches: Sequence[tuple[Any, Any]] = ()


class TorchTask(BaseTask):
    """Computes `loss(model(input), target)`, or takes the loss that the model returns. It serves `dataset=torch`.

    Args:
        model, loss: As built from the config.
        target: The key of the target in a dict. None is the first of labels, label, targets, target and y.
        average: What the loss is a mean over: "rows"; "targets", without the ignored ones; "next_tokens", which are
            the targets after the first of each row; or "batch", for a loss that compares rows. "auto" measures it.
        ignore_index: The target that the loss ignores. None is the loss's own `ignore_index`, or else any negative one.
        metrics: By name, objects with `update`, `compute` and `reset`, or functions of (predictions, targets).
        monitor: The metric that picks the best checkpoint: "loss", "accuracy", "map@r", "cmc@1", or one of
            `metrics`. None is "map@r" for a loss that compares rows by their labels, and otherwise "loss".
        maximize: Whether higher is better. None asks the metric's `higher_is_better`.
        eval_batch_size: The rows in a validation or test batch. None is as many as in a training micro-batch.
    """

    heads = ()

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        target: str | None = None,
        average: Literal["auto"] | Average = "auto",
        ignore_index: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        monitor: str | None = None,
        maximize: bool | None = None,
        eval_batch_size: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, but it is {describe(model)}.")
        super().__init__(model, loss)
        check_range("eval_batch_size", eval_batch_size, at_least=1)
        self._caller, self._metrics = Caller(model, target), check_metrics(metrics or {})
        self._has_own_loss, self._is_cut = isinstance(loss, LossFromModel), False
        if average == "batch" and self._has_own_loss:
            raise ArgumentError("average=batch needs a loss apart from the model, to give it the rows of all ranks.")
        self._is_stated, self._given_batch_size = average != "auto", eval_batch_size
        self._takes_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
        self._mean = Mean(
            "targets" if average == "auto" else average,
            getattr(loss, "ignore_index", None) if ignore_index is None else ignore_index,
            getattr(loss, "weight", None) if self._takes_classes else None,
        )
        self.couples_rows = average == "batch"
        self._distance: Distance | None = None
        self._is_monitor_given, self._scored = monitor is not None, _Latest()
        monitor = monitor or "loss"
        self.monitor = Monitor(monitor, self._is_higher_better(monitor) if maximize is None else maximize)

    def examine(self, read: Callable[[Any], Batch], batches: Sequence[NDArray[np.int64]], n_parts: int) -> None:
        """Initialise lazy layers, choose the evaluation batch size, and find what the loss is a mean over."""
        n_rows = max(max(map(len, batches)) // n_parts, 2)
        self.eval_batch_size, self._is_cut = self._given_batch_size or n_rows, n_parts > 1
        if any(map(nn.parameter.is_lazy, self.parameters())):
            with torch.no_grad():
                self.eval()._run(read(batches[0][:n_rows]))
            self.train()
        if not self._has_own_loss and not type(self.loss).__module__.startswith("torch."):
            self._look_for_embeddings(read(batches[0][: min(n_rows, PROBED_ROWS)]))
        if self._is_cut and any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in self.modules()):
            log.warning("Batch normalisation sees one micro-batch at a time, so results change with their number.")
        if not self._is_stated:
            probed = [rows[: min(n_rows, PROBED_ROWS)] for rows in batches if len(rows) > 1]
            self._measure_mean([Cut(read(rows), [read(half) for half in np.array_split(rows, 2)]) for rows in probed])

    def _look_for_embeddings(self, batch: Batch) -> None:
        """Validate by retrieval if the loss compares rows. Its own value would depend on which share a batch."""
        inputs, labels = self._caller.split(batch.data)
        if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
            return
        before = Snapshot([self], {}, max_bytes=1 << 24)  # Large weights do not change in evaluation.
        with torch.no_grad(), eager():
            output = predictions_in(self.eval()._caller.without_target(inputs))
        self.train()
        before.restore()
        if not isinstance(output, Tensor) or output.ndim != 2 or not output.is_floating_point():
            return
        self._distance = find_distance(self.loss, output, labels)
        if not self._distance and type(self.loss).__module__.startswith(METRIC_LEARNING):
            self._distance = "cosine"  # It compares each row with proxies.
        if self._distance and not self._is_monitor_given:
            self.monitor = Monitor(RETRIEVAL[0], maximize=True)
            log.info(f"The outputs are embeddings, so val/{RETRIEVAL[0]} picks the best checkpoint (task.monitor)")

    def _measure_mean(self, cuts: Sequence[Cut]) -> None:
        halves = [half for cut in cuts for half in cut.halves]
        candidates = self._likely_means([self._caller.split(cut.whole.data)[1] for cut in cuts])
        self._mean = candidates[0]
        if not self._is_cut and all(
            len({self._count(m, half) / half.n_rows for half in halves}) < 2 for m in candidates
        ):
            return  # They would all give the same validation loss.
        if found := find_mean(self, lambda batch: self._run(batch)[0], self._count, cuts, candidates):
            self._mean = found
            log.info(f"The loss is {found} (task.average)")
        elif self._is_cut:
            raise InputError(
                "With trainer.accumulate or trainer.ranks, the update would change: the gradients of two half "
                "batches do not add up to that of the whole. Leave both at 1. Or, if the loss skips a padding id, "
                "set task.ignore_index; if it compares rows, task.average=batch; and if it is a mean but something "
                "in it is random, task.average=rows, targets or next_tokens."
            )
        else:
            log.warning(
                f"The loss fits no known mean. Validation takes it for {self._mean}; task.average changes that."
            )

    def counts(self, batch: Batch) -> dict[str, float]:
        """Return the count of what the loss is a mean over. A whole batch needs none, and so rounds as a plain loop."""
        return {"loss": self._count(self._mean, batch) if self._is_cut else 1}

    def forward(self, batch: Batch, step: int) -> StepOutput:
        """Run the model and the loss."""
        if not self._is_cut:
            return StepOutput({"loss": self._run(batch)[0]}, {})
        if not (count := self._count(self._mean, batch)):  # The mean would be NaN.
            return StepOutput({"loss": torch.zeros((), device=self.device, requires_grad=True)}, {})
        return StepOutput({"loss": self._run(batch)[0].float() * count}, {})

    def infer(self, batch: Batch) -> Inferred:
        """Return the batch's loss and its hits, and its predictions if there are other metrics."""
        (loss, output), target = self._run(batch), self._caller.split(batch.data)[1]
        predictions, count = predictions_in(output), self._count(self._mean, batch)
        kept = map_leaves(Tensor, _widened, (predictions, target)) if self._metrics or self._distance else None
        return Inferred(float(loss) if count else 0.0, count, self._hits(predictions, target), kept)

    def score(self, inferred: Sequence[Inferred]) -> Scores:
        """Return the loss, the accuracy if the targets are class labels, and the configured metrics."""
        total = sum(batch.weight for batch in inferred)
        values = {"loss": sum(batch.loss * batch.weight for batch in inferred) / total if total else float("nan")}
        if len(hits := [batch.hits for batch in inferred if batch.hits]) == len(inferred):
            values["accuracy"] = sum(right for right, _ in hits) / max(sum(n for _, n in hits), 1)
        self._scored.batches = kept = [batch.kept for batch in inferred if batch.kept]
        if self._distance:
            values |= score_retrieval(kept, self._distance)
        for name, metric in self._metrics.items():
            values |= score_metric(name, metric, kept)
        if self.monitor.metric not in values:
            raise InputError(f"task.monitor is {self.monitor.metric}, but the metrics are {listing([*values], 20)}.")
        self.headline_metrics = [name for name in values if "/" not in name or name == self.monitor.metric]
        return Scores(values, {RETRIEVAL[0]: f"{self._distance}, over the whole split"} if self._distance else {})

    def is_monitor_blind(self) -> bool:
        """Return whether the monitored metric gives random and perfect predictions the score of the model's."""
        name, kept = self.monitor.metric.partition("/")[0], self._scored.batches
        if name not in self._metrics:
            return name == "loss"  # It follows any change of the predictions, unless it has nothing to measure.
        targets, metric = [target for _, target in kept], self._metrics[name]
        trials = zip(*(other_predictions(*batch) for batch in kept), strict=False)
        try:
            scores = [score_metric(name, metric, list(zip(x, targets, strict=True))) for x in trials]
        except InputError:  # It looks at the predictions, if only to refuse them.
            return False
        own = score_metric(name, metric, kept)[self.monitor.metric]
        return all(other.get(self.monitor.metric) == own for other in scores)

    def predict_split(self, split: Items, output: Path, batch_size: int | None = None) -> None:
        """Write the model's output for each item to a .npy, .csv or .pt file."""
        check_output(output)
        outputs, size = [], batch_size or PREDICTED_ROWS
        with progress("Predicting", len(split)) as advance:
            for indices in np.array_split(np.arange(len(split)), range(size, len(split), size)):
                inputs, _ = self._caller.split(split.read(indices, seeds_of(indices)).data)
                inputs = moved(inputs, self.device)
                outputs.append(map_leaves(Tensor, _widened, predictions_in(self._caller.without_target(inputs))))
                advance(len(indices), "")
        write_outputs(output, outputs)

    def _run(self, batch: Batch) -> tuple[Tensor, Any]:
        """Return the mean loss, and the model's output."""
        if self._has_own_loss:
            output = self._caller.with_target(batch.data)
            return self.loss(output), output
        inputs, target = self._caller.split(batch.data)
        if target is None:
            raise InputError(f"The loss needs a target, and the batch is {describe(batch.data)}. Set task.target.")
        output = self._caller.without_target(inputs)
        return self.loss(getattr(output, "logits", output), target), output

    def _count(self, mean: Mean, batch: Batch) -> float:
        return mean.count(self._caller.split(batch.data)[1], batch.n_rows)

    def _likely_means(self, targets: Sequence[Any]) -> list[Mean]:
        # The first decides where the first batches cannot, as when none of them is padded.
        overs: list[Average] = ["targets", "next_tokens", "rows"]
        names = [type(part).__name__ for part in self.model.modules()]
        if self._has_own_loss and any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
            overs = ["next_tokens", "targets", "rows"]
        ignored = [self._mean.ignore_index]
        ends = [
            t[:, -1].flatten() for t in targets if isinstance(t, Tensor) and t.ndim > 1 and not t.is_floating_point()
        ]
        if ends and ignored == [None]:  # If the loss skips a padding id, that is what most rows end with.
            ignored.append(int(torch.cat(ends).long().cpu().mode().values))
        return [replace(self._mean, over=over, ignore_index=index) for index in ignored for over in overs]

    def _hits(self, predictions: Any, target: Any) -> tuple[int, int] | None:
        if not isinstance(predictions, Tensor) or not isinstance(target, Tensor):
            return None
        if isinstance(self.loss, nn.BCEWithLogitsLoss | nn.BCELoss) and bool((target == target.round()).all()):
            threshold = 0.5 if isinstance(self.loss, nn.BCELoss) else 0
            return int(((predictions > threshold) == target.bool()).sum()), target.numel()
        has_classes = predictions.ndim == target.ndim + 1 and (target.ndim == 1 or self._takes_classes)
        if not has_classes or target.is_floating_point() or len(predictions) != len(target) or self._takes_embeddings:
            return None
        counted = self._mean.counted(target)
        if predictions.shape[1] < 2 or (target[counted] >= predictions.shape[1]).any():
            return None
        return int(((predictions.argmax(1) == target) & counted).sum()), int(counted.sum())

    @property
    def _takes_embeddings(self) -> bool:
        """They look like logits, but have no accuracy."""
        return bool(self._distance) or self.couples_rows

    def _is_higher_better(self, monitor: str) -> bool:
        known = {"loss": False, "accuracy": True, **dict.fromkeys(RETRIEVAL, True)}
        known |= {name: getattr(metric, "higher_is_better", None) for name, metric in self._metrics.items()}  # type: ignore[misc]
        if (name := monitor.partition("/")[0]) not in known:
            raise ArgumentError(f"monitor must be one of {listing([*known], 20)}; not {monitor!r}.")
        if known[name] is None:
            raise ArgumentError(f"maximize must be set, since {name} does not say whether higher is better.")
        return known[name]


def _widened(tensor: Tensor) -> Tensor:
    """Return the values on the host, and out of half precision, which NumPy and many metrics lack."""
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else None)
