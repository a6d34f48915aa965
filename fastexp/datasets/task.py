"""What the built-in tasks share."""

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.optim import Optimizer


class BaseTask(nn.Module):
    """One model, one loss and one optimizer. A task that was built for prediction has no loss."""

    couples_rows = False
    loss: nn.Module

    def __init__(self, model: nn.Module, loss: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        if loss is not None:
            self.loss = loss

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def optimizers(self, make: Callable[[Iterable[nn.Parameter]], Optimizer]) -> list[Optimizer]:
        return [make(self.parameters())]
