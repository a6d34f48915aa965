"""Adagrad, with a sum of squares for each weight or for each row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.optimizer import ParamsT

from fastexp.optimizers.base import TableOptimizer
from fastexp.protocols import Side
from fastexp.support.errors import check_range


class Adagrad(TableOptimizer):
    """sum += g², then weight -= lr * g / (sqrt(sum) + eps). A repeated row's gradients add up before the square."""

    def __init__(self, params: ParamsT, lr: float = 0.02, *, eps: float = 1e-8, impl: Side = "optimized") -> None:
        check_range("eps", eps, above=0)
        super().__init__(params, {"lr": lr, "eps": eps}, impl)

    def _sums(self, parameter: Tensor, shape: torch.Size) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["sum"] = parameter.new_zeros(shape)
        sums: Tensor = state["sum"]
        return sums

    def _update_in_torch(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        sums, step = self._sums(parameter, parameter.shape), torch.zeros(())  # The step matters only to a decay.
        plain: dict[str, Any] = {"weight_decay": 0, "lr_decay": 0, "maximize": False, "foreach": False}
        with torch.sparse.check_sparse_tensor_invariants(False):  # Saying so keeps torch from warning.
            adagrad([parameter], [gradient], [sums], [step], lr=group["lr"], eps=group["eps"], **plain)

    def _update_rows(
        self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: dict[str, Any]
    ) -> None:
        from fastexp.optimizers import kernels

        lr, eps = (gradients.dtype.type(group[key]) for key in ("lr", "eps"))
        kernels.adagrad(table.detach().numpy(), self._sums(table, table.shape).numpy(), rows, gradients, lr, eps)

    def _update_dense(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """As a table of one row: one pass, where torch takes four."""
        from fastexp.optimizers import kernels

        tensors = parameter.detach(), self._sums(parameter, parameter.shape), gradient.contiguous()
        table, sums, gradients = (tensor.view(1, -1).numpy() for tensor in tensors)
        lr, eps = (table.dtype.type(group[key]) for key in ("lr", "eps"))
        kernels.adagrad(table, sums, np.zeros(1, np.int64), gradients, lr, eps)


class RowwiseAdagrad(Adagrad):
    """A table keeps one sum a row, of the mean of g² over the row. Dense parameters get plain Adagrad."""

    def _update_in_torch(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not gradient.is_sparse:
            super()._update_in_torch(parameter, gradient, group)
            return
        gradient = gradient.coalesce()
        rows, values = gradient.indices()[0], gradient.values()
        sums = self._sums(parameter, parameter.shape[:1])
        sums[rows] += values.square().mean(1)
        parameter[rows] -= group["lr"] * values / (sums[rows].sqrt() + group["eps"])[:, None]

    def _update_rows(
        self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: dict[str, Any]
    ) -> None:
        from fastexp.optimizers import kernels

        lr, eps = (gradients.dtype.type(group[key]) for key in ("lr", "eps"))
        sums = self._sums(table, table.shape[:1]).numpy()
        kernels.rowwise_adagrad(table.detach().numpy(), sums, rows, gradients, lr, eps)
