"""The base class of tasks."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from fastexp.protocols import Monitor
from fastexp.support.errors import InputError


class BaseTask(nn.Module):
    """A task with one model, one loss and one optimizer.

    A subclass sets `monitor`, and implements `counts`, `forward`, `infer` and `score`. `Task` describes those, and the
    class attributes whose defaults are given here.

    Args:
        model: The model, as built from the config.
        loss: The loss, or None when the task is built for `python -m fastexp.predict`.
    """

    monitor: Monitor
    heads: Sequence[str] = ("output",)
    headline_metrics: Sequence[str] = ()
    couples_rows = False
    eval_batch_size = 256
    loss: nn.Module

    def __init__(self, model: nn.Module, loss: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        if loss is not None:
            self.loss = loss

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return next(self.parameters()).device

    def optimizers(self, make: Callable[[Iterable[nn.Parameter]], Optimizer]) -> list[Optimizer]:
        """Return one optimizer for all parameters. `make(parameters)` builds the configured one."""
        return [make(self.parameters())]

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Read raw input from `source`, and write predictions to `output`. Optional."""
        raise InputError(f"{type(self).__name__} has no `predict` method, so this run cannot predict.")
