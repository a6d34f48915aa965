"""The optimizers' base class, which chooses the backend that updates each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from fastexp.kernels.backends import Backend, ChosenBackend, check_backend, choose_table_backend
from fastexp.kernels.tensors import is_merged, is_table_gradient, own_part, totals_in_place_of_rows
from fastexp.protocols import Side
from fastexp.support.errors import check_range

Group = dict[str, Any]


class TableOptimizer(Optimizer, ABC):
    """An optimizer without momentum or weight decay, which would make sparse updates differ from dense ones."""

    fused_as: str
    """Which of TorchRec's fused optimizers equals it, for sharded tables."""

    def __init__(self, params: ParamsT, defaults: Group, impl: Side, backend: Backend) -> None:
        check_range("lr", defaults["lr"], at_least=0)
        check_backend(impl, backend)
        super().__init__(params, defaults)
        self.impl = impl
        self.backend = backend
        self.backend_used: ChosenBackend = "torch"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "impl": self.impl, "backend": self.backend, "backend_used": self.backend_used}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. If given, `closure` is called first, and its loss is returned."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            dense = []
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if self.impl == "reference" or (gradient.is_sparse and not is_table_gradient(gradient)):
                    self._update_plainly(parameter, gradient, group)
                elif gradient.is_sparse:
                    self._update_table(parameter, gradient, group)
                else:
                    dense.append(parameter)
            if dense:
                self._update_dense(dense, [own_part(parameter.grad) for parameter in dense], group)
        return loss

    def _update_table(self, table: Tensor, gradient: Tensor, group: Group) -> None:
        self.backend_used = choose_table_backend(self.backend, table, "fastexp.optimizers.in_triton")
        if self.backend_used == "numba":
            self._update_in_numba(table, *_merged_rows(gradient), group)
        elif self.backend_used == "triton":
            self._update_in_triton(table, gradient, group)
        else:
            rows, totals = totals_in_place_of_rows(gradient)  # Duplicate rows all write the same value.
            table.index_copy_(0, rows, table[rows].sub_(self._steps(table, rows, totals, group), alpha=group["lr"]))
        torch.autograd.graph.increment_version(table)

    @abstractmethod
    def _update_plainly(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        """Apply the reference implementation's update."""

    @abstractmethod
    def _update_dense(self, parameters: list[Tensor], gradients: list[Tensor], group: Group) -> None: ...

    @abstractmethod
    def _update_in_numba(self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: Group) -> None:
        """Update the table's `rows`, which are distinct."""

    @abstractmethod
    def _update_in_triton(self, table: Tensor, gradient: Tensor, group: Group) -> None: ...

    @abstractmethod
    def _steps(self, table: Tensor, rows: Tensor, totals: Tensor, group: Group) -> Tensor:
        """Update the state of `rows` in plain torch, and return their step before scaling by lr."""


def _merged_rows(gradient: Tensor) -> tuple[NDArray[np.int64], NDArray[Any]]:
    if not is_merged(gradient):
        from fastexp.kernels.embeddings_numba import sum_by_row

        gradient = sum_by_row(gradient._indices()[0].contiguous().numpy(), gradient._values(), gradient.shape)
    rows = gradient._indices()[0].contiguous().numpy()
    if len(rows) and (rows[0] < 0 or rows[-1] >= len(gradient)):
        raise IndexError(f"The sparse gradient has rows outside its table of {len(gradient)}.")
    return rows, gradient._values().contiguous().numpy()
