"""Plain stochastic gradient descent."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from fastexp.kernels.backends import Backend
from fastexp.kernels.tensors import own_part
from fastexp.optimizers.base import Group, TableOptimizer
from fastexp.protocols import Side


class SGD(TableOptimizer):
    """SGD for dense and sparse gradients: `weight -= lr * g`, without momentum or weight decay.

    Args:
        params: The parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        impl: "reference" updates one parameter at a time with plain torch. "optimized" updates the rows of a sparse
            embedding gradient in one pass, and dense parameters together.
        backend: What runs the optimized update of embedding tables: "numba" (CPU), "triton" (GPU) or "torch". "auto"
            is numba on the CPU, Triton on an NVIDIA GPU where it passes a self-test, and otherwise torch.
            Half-precision tables use torch in place of numba.
    """

    fused_as = "sgd"

    def __init__(
        self, params: ParamsT, lr: float = 0.1, *, impl: Side = "optimized", backend: Backend = "auto"
    ) -> None:
        super().__init__(params, {"lr": lr}, impl, backend)

    def _update_plainly(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        plain: dict[str, Any] = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
        sgd([parameter], [gradient], [None], gradient.is_sparse, foreach=False, lr=group["lr"], **plain)

    def _update_dense(self, parameters: list[Tensor], gradients: list[Tensor], group: Group) -> None:
        torch._foreach_add_(list(map(own_part, parameters)), gradients, alpha=-group["lr"])

    def _update_in_numba(self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: Group) -> None:
        from fastexp.optimizers import in_numba

        in_numba.sgd(table.detach().numpy(), rows, gradients, gradients.dtype.type(group["lr"]))

    def _update_in_triton(self, table: Tensor, gradient: Tensor, group: Group) -> None:
        from fastexp.optimizers.in_triton import update_table

        update_table("sgd", table, table.new_empty(1), gradient, group["lr"], eps=0)

    def _steps(self, table: Tensor, rows: Tensor, totals: Tensor, group: Group) -> Tensor:
        return totals
