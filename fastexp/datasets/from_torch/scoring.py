"""Combining batches: what a user's loss is a mean over, and the metrics that a config names."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastexp.datasets.from_torch.calls import describe
from fastexp.metrics import retrieval_scores
from fastexp.parity.arithmetic import eager
from fastexp.parity.sides import Snapshot, forked_generators
from fastexp.support.devices import without_cudnn
from fastexp.support.errors import InputError, describe_fault
from fastexp.support.trees import map_leaves

# What a user's loss is a mean over, which decides how the losses of several batches or micro-batches add up.
# It is measured and not assumed: weighted by the right counts, the gradients of two half batches give that of the
# whole.

Average = Literal["targets", "next_tokens", "rows", "batch"]
SAMPLED_ELEMENTS = 4096
RETRIEVAL = ("map@r", "cmc@1")
NOISE, TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-5, 1e-3, 5e-2


class Cut(NamedTuple):
    """A batch, and its two halves, each collated by itself as a micro-batch is."""

    whole: Any
    halves: Sequence[Any]


@dataclass(frozen=True)
class Mean:
    """One way to average a loss. Without an `ignore_index`, the negative targets are the ignored ones."""

    over: Average
    ignore_index: int | None
    class_weights: Tensor | None = field(compare=False)

    def __str__(self) -> str:
        ignoring = "" if self.ignore_index is None or self.over == "rows" else f" other than {self.ignore_index}"
        return f"a mean over {self.over.replace('_', ' ')}{ignoring}"

    def count(self, target: Any, n_rows: int) -> float:
        if self.over in ("rows", "batch") or not isinstance(target, Tensor):
            return n_rows
        if self.over == "next_tokens" and target.ndim > 1:
            target = target[:, 1:]
        if target.is_floating_point():
            return int(target.numel())
        counted = self.counted(target)
        if self.class_weights is None:
            return int(counted.sum())
        return float(self.class_weights.to(target.device)[target[counted].long()].sum())

    def counted(self, target: Tensor) -> Tensor:
        return target >= 0 if self.ignore_index is None else target != self.ignore_index


def find_mean(
    task: nn.Module,
    mean_loss: Callable[[Any], Tensor],
    count: Callable[[Mean, Any], float],
    cuts: Sequence[Cut],
    candidates: Sequence[Mean],
) -> Mean | None:
    """Return the candidate that fits best, the first of those that fit alike, or None. The task is left as it was."""
    weights = [weight for weight in task.parameters() if weight.requires_grad]
    misfits, size = dict.fromkeys(candidates, 0.0), 0.0
    before = Snapshot([task], {})
    task.eval()
    with eager(), without_cudnn():
        for whole, halves in cuts:
            counts = {mean: [count(mean, half) for half in halves] for mean in candidates}
            if not all(counts[candidates[0]]):
                continue
            expected, first, second = (_gradient_sample(mean_loss(batch), weights) for batch in (whole, *halves))
            size += float(expected.square().sum())
            for mean, (a, b) in counts.items():
                # The whole has padding that its halves may lack, and a mean that counts that is not the loss's.
                for total in (a + b, count(mean, whole)):
                    misfits[mean] += float(((a * first + b * second) / (total or 1) - expected).square().sum())
    task.train()
    before.restore()
    if not size > 0:
        return None
    errors = {mean: max((misfit / size) ** 0.5, NOISE) for mean, misfit in misfits.items()}
    best = min(errors, key=errors.__getitem__)
    is_half = any(weight.element_size() < 4 for weight in weights)
    return best if errors[best] < (HALF_PRECISION_TOLERANCE if is_half else TOLERANCE) else None


def _gradient_sample(loss: Tensor, weights: Sequence[Tensor]) -> Tensor:
    loss.backward()
    samples = []
    for weight in weights:
        gradient, weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense(), None
        samples.append(gradient.flatten()[:: 1 + weight.numel() // SAMPLED_ELEMENTS].real.float().cpu().clone())
    return torch.cat(samples)


# Whether a loss compares rows by their labels, so that the model's outputs are embeddings, and how they retrieve.

Distance = Literal["euclidean", "cosine"]


def find_distance(loss: nn.Module, output: Tensor, labels: Tensor) -> Distance | None:
    """Return how the loss compares rows, if only the rows that share a label matter to it, and not which label."""
    classes = labels[labels >= 0].unique()
    a, b = classes[:2].tolist() if len(classes) > 1 else (0, 1)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(8, output.shape[1], generator=generator).to(output)

    def value(embeddings: Tensor, grouping: list[int]) -> float:
        before = Snapshot([loss], {})
        try:
            with torch.no_grad(), eager(), forked_generators():  # So that it draws the same triplets each time.
                return float(loss(embeddings, labels.new_tensor(grouping)))
        finally:
            before.restore()

    try:
        plain, renamed, regrouped = (value(rows, x) for x in ([a, b] * 4, [b, a] * 4, [a, a, b, b] * 2))
        stretched = value(rows * rows.new_tensor([1, 2, 4, 8] * 2)[:, None], [a, b] * 4)
    except Exception:  # It takes something else, such as probabilities.
        return None
    if not math.isclose(plain, renamed, rel_tol=1e-6) or not abs(plain - regrouped) > 1e-5 * abs(plain):
        return None
    return "cosine" if math.isclose(plain, stretched, rel_tol=1e-5) else "euclidean"


def score_retrieval(batches: Sequence[tuple[Tensor, Tensor]], distance: Distance) -> dict[str, float]:
    embeddings, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    embeddings = nn.functional.normalize(embeddings) if distance == "cosine" else embeddings
    scores = retrieval_scores(embeddings.numpy(), labels.numpy())
    return {name: scores[name] for name in RETRIEVAL}


def other_predictions(predictions: Any, target: Any) -> Iterator[Any]:
    """Yield random predictions, and if their form is plain, perfect ones."""
    generator = torch.Generator().manual_seed(0)

    def drawn(x: Tensor) -> Tensor:
        return torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else x.roll(1, 0)

    yield map_leaves(Tensor, drawn, predictions)
    if not isinstance(predictions, Tensor) or not isinstance(target, Tensor):
        return
    if predictions.numel() == target.numel():
        yield target.reshape(predictions.shape).to(predictions)
    for axis in (1, -1) if predictions.ndim == target.ndim + 1 else ():
        if predictions.select(axis, 0).shape == target.shape:
            classes = target.long().clamp(0, predictions.shape[axis] - 1).unsqueeze(axis)
            yield torch.zeros_like(predictions).scatter(axis, classes, 1)
            return


# The metrics that a config names: objects like those of torchmetrics, and plain functions.


def check_metrics(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping) or not all(callable(m) or hasattr(m, "compute") for m in metrics.values()):
        raise InputError(
            "task.metrics must give each metric a name, as in `f1: {_target_: torchmetrics.F1Score, task: binary}`, "
            f"but it is {describe(metrics)}."
        )
    if "loss" in metrics:
        raise InputError("task.metrics.loss would hide the validation loss. Give it another name.")
    for metric in metrics.values():
        for part in metric.modules() if isinstance(metric, torch.nn.Module) else ():
            if hasattr(part, "distributed_available_fn"):  # Rank 0 scores all rows, and must not wait for the others.
                part.distributed_available_fn = lambda: False  # type: ignore[assignment]
    return dict(metrics)


def score_metric(name: str, metric: Any, batches: Sequence[tuple[Any, Any]]) -> dict[str, float]:
    """Score one metric."""
    # `batches` has the predictions and the target of each. A metric with several values gives NAME/KEY for each.
    try:
        return dict(_flattened(name, _compute(metric, batches)))
    except Exception as error:
        predictions, target = map(describe, batches[0])
        raise InputError(
            f"task.metrics.{name} failed on predictions like {predictions} and targets like {target}: "
            f"{describe_fault(error)}\nA metric gets the model's raw output. If it needs class labels, wrap it in a "
            "function that takes the argmax."
        ) from error


def _compute(metric: Any, batches: Sequence[tuple[Any, Any]]) -> Any:
    if hasattr(metric, "compute"):
        metric.reset()
        for predictions, target in batches:
            metric.update(predictions, target)
        return metric.compute()
    predictions, target = (torch.cat(column) for column in zip(*batches, strict=True))
    if next(iter(inspect.signature(metric).parameters), None) == "y_true":  # scikit-learn's order
        return metric(target.numpy(), predictions.numpy())
    return metric(predictions, target)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor | np.ndarray):
        value = value.squeeze().tolist()
    if isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}/{key}", part)
    else:
        yield name, float(value)
