"""An exponential moving average of the weights that train, as torch's AveragedModel keeps it.

That class would copy the whole model, with its frozen weights and its compiled code.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class MovingAverage:
    def __init__(self, task: nn.Module, decay: float) -> None:
        self._weights, self._update = dict(task.named_parameters()), get_ema_multi_avg_fn(decay)
        self._aliases = dict(task.named_parameters(remove_duplicate=False))
        self._means: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self) -> None:
        """Take in the weights after a step. A weight's mean starts with the first step in which it trains."""
        if self._means:
            self._update([*self._means.values()], [_wide(self._weights[name]) for name in self._means], None)
        for name, weight in self._weights.items():
            if weight.requires_grad and name not in self._means:
                self._means[name] = _wide(weight).clone()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the task the averaged weights for the block."""
        own = {name: self._weights[name].detach().clone() for name in self._means}
        self._assign(self._means)
        try:
            yield
        finally:
            self._assign(own)

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._weights[name].copy_(value)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the means by their names in the task's `state_dict`, where a tied weight has several."""
        means = {id(self._weights[name]): mean for name, mean in self._means.items()}
        return {name: means[id(weight)] for name, weight in self._aliases.items() if id(weight) in means}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        self._means = {name: saved[name].to(weight.device) for name, weight in self._weights.items() if name in saved}


def _wide(weight: Tensor) -> Tensor:
    """Half precision would round each update away."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
