"""What the optimizers share: choosing, for each parameter, between torch's update and the compiled one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from fastexp.protocols import Side
from fastexp.support.errors import check_choice, check_range
from fastexp.support.sparse import is_merged


class TableOptimizer(Optimizer, ABC):
    """There is no momentum or weight decay, with which a sparse update would no longer equal the dense one."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], impl: Side) -> None:
        check_range("lr", defaults["lr"], at_least=0)
        check_choice("impl", impl, get_args(Side))
        super().__init__(params, defaults)
        self.impl = impl
        self.backend_used = "torch"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "impl": self.impl, "backend_used": self.backend_used}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if self.impl == "optimized" and _is_compiled(parameter, parameter.grad):
                    if parameter.grad.is_sparse:
                        self._update_rows(parameter, *_merged_rows(parameter.grad), group)
                    else:
                        self._update_dense(parameter, parameter.grad, group)
                    torch.autograd.graph.increment_version(parameter)
                    self.backend_used = "numba"
                else:
                    self._update_in_torch(parameter, parameter.grad, group)
        return loss

    @abstractmethod
    def _update_in_torch(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None: ...

    def _update_dense(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """For the optimized side, where it can do better than torch."""
        self._update_in_torch(parameter, gradient, group)

    @abstractmethod
    def _update_rows(
        self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: dict[str, Any]
    ) -> None:
        """The rows are distinct."""


def _is_compiled(parameter: Tensor, gradient: Tensor) -> bool:
    fits = gradient.sparse_dim() == gradient.dense_dim() == 1 if gradient.is_sparse else parameter.is_contiguous()
    return fits and parameter.is_cpu and parameter.dtype in (torch.float32, torch.float64)


def _merged_rows(gradient: Tensor) -> tuple[NDArray[np.int64], NDArray[Any]]:
    if not is_merged(gradient):
        from fastexp.support.sparse_numba import sum_by_row

        gradient = sum_by_row(gradient._indices()[0].contiguous().numpy(), gradient._values(), gradient.shape)
    rows = gradient._indices()[0].contiguous().numpy()
    if len(rows) and (rows[0] < 0 or rows[-1] >= len(gradient)):
        raise IndexError(f"The sparse gradient has rows outside its table of {len(gradient)}.")
    return rows, gradient._values().contiguous().numpy()
