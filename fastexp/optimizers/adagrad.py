"""Adagrad, with a sum of squares for each weight or for each row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.optimizer import ParamsT

from fastexp.kernels.backends import Backend, choose_table_backend
from fastexp.kernels.tensors import own_part
from fastexp.optimizers.base import Group, TableOptimizer
from fastexp.protocols import Side
from fastexp.support.errors import check_range


class Adagrad(TableOptimizer):
    """Adagrad for dense and sparse gradients: `sum += g²`, then `weight -= lr * g / (sqrt(sum) + eps)`.

    The gradients of a repeated embedding row are summed before they are squared. There is no weight decay or learning
    rate decay. Other arguments are those of `SGD`.

    Args:
        eps: A positive constant that keeps the denominator from being zero.
    """

    fused_as = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        *,
        eps: float = 1e-8,
        impl: Side = "optimized",
        backend: Backend = "auto",
    ) -> None:
        check_range("eps", eps, above=0)
        super().__init__(params, {"lr": lr, "eps": eps}, impl, backend)

    def _sums(self, parameter: Tensor, *, by_row: bool = False) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["sum"] = (
                parameter.new_zeros(len(parameter))
                if by_row
                else torch.zeros_like(parameter, memory_format=torch.contiguous_format)
            )
        sums: Tensor = state["sum"]
        return sums

    def _update_plainly(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        sums, step = self._sums(parameter), torch.zeros(())  # Only lr_decay uses the step count.
        plain: dict[str, Any] = {"weight_decay": 0, "lr_decay": 0, "maximize": False, "foreach": False}
        with torch.sparse.check_sparse_tensor_invariants(False):  # Opting out explicitly silences a warning.
            adagrad([parameter], [gradient], [sums], [step], lr=group["lr"], eps=group["eps"], **plain)

    def _update_dense(self, parameters: list[Tensor], gradients: list[Tensor], group: Group) -> None:
        sums = [own_part(self._sums(parameter)) for parameter in parameters]
        parameters = list(map(own_part, parameters))
        if all(choose_table_backend(self.backend, p) == "numba" and p.is_contiguous() for p in parameters):
            from fastexp.optimizers import in_numba

            for tensors in zip(parameters, sums, gradients, strict=True):  # Treat each as a one-row table.
                table, squares, values = (tensor.detach().reshape(1, tensor.numel()).numpy() for tensor in tensors)
                in_numba.adagrad(table, squares, np.zeros(1, np.int64), values, *_rates(group, table))
            torch.autograd.graph.increment_version(parameters)
            self.backend_used = "numba"
            return
        torch._foreach_addcmul_(sums, gradients, gradients)
        scales = torch._foreach_sqrt(sums)
        torch._foreach_add_(scales, group["eps"])
        torch._foreach_addcdiv_(parameters, gradients, scales, -group["lr"])

    def _update_in_numba(self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: Group) -> None:
        from fastexp.optimizers import in_numba

        sums = self._sums(table).numpy()
        in_numba.adagrad(table.detach().numpy(), sums, rows, gradients, *_rates(group, gradients))

    def _update_in_triton(self, table: Tensor, gradient: Tensor, group: Group) -> None:
        from fastexp.optimizers.in_triton import update_table

        sums = self.state[table]["sum"] = self._sums(table).contiguous()
        update_table("adagrad", table, sums, gradient, group["lr"], group["eps"])

    def _steps(self, table: Tensor, rows: Tensor, totals: Tensor, group: Group) -> Tensor:
        squares = self._sums(table)[rows].addcmul_(totals, totals)
        self._sums(table).index_copy_(0, rows, squares)
        return totals / squares.sqrt_().add_(group["eps"])


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator per embedding row, which sums the mean of g² over the row.

    Parameters with dense gradients get ordinary Adagrad. The arguments are those of `Adagrad` and `SGD`.
    """

    fused_as = "rowwise_adagrad"

    def _update_plainly(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        if not gradient.is_sparse:
            super()._update_plainly(parameter, gradient, group)
            return
        gradient = gradient.coalesce()
        rows, values = gradient.indices()[0], gradient.values()
        sums = self._sums(parameter, by_row=True)
        sums[rows] += values.square().mean(1)
        parameter[rows] -= group["lr"] * values / (sums[rows].sqrt() + group["eps"])[:, None]

    def _update_in_numba(self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: Group) -> None:
        from fastexp.optimizers import in_numba

        sums = self._sums(table, by_row=True).numpy()
        in_numba.rowwise_adagrad(table.detach().numpy(), sums, rows, gradients, *_rates(group, gradients))

    def _update_in_triton(self, table: Tensor, gradient: Tensor, group: Group) -> None:
        from fastexp.optimizers.in_triton import update_table

        update_table("rowwise_adagrad", table, self._sums(table, by_row=True), gradient, group["lr"], group["eps"])

    def _steps(self, table: Tensor, rows: Tensor, totals: Tensor, group: Group) -> Tensor:
        sums = self._sums(table, by_row=True)
        squares = sums[rows] + totals.square().mean(1)
        sums.index_copy_(0, rows, squares)
        return totals / squares.sqrt_().add_(group["eps"])[:, None]


def _rates(group: Group, like: NDArray[Any]) -> tuple[float, float]:
    """Return lr and eps in the dtype of `like`. With Python floats, numba would compute in float64."""
    return like.dtype.type(group["lr"]), like.dtype.type(group["eps"])
