"""The metrics that a config names: objects like those of torchmetrics, and plain functions."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.datasets.from_torch.calls import describe
from fastexp.support.errors import InputError, describe_fault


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
    """`batches` has the predictions and the target of each. A metric with several values gives NAME/KEY for each."""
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
