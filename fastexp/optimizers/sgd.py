"""Plain stochastic gradient descent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from fastexp.optimizers.base import TableOptimizer
from fastexp.protocols import Side


class SGD(TableOptimizer):
    def __init__(self, params: ParamsT, lr: float = 0.1, *, impl: Side = "optimized") -> None:
        super().__init__(params, {"lr": lr}, impl)

    def _update_in_torch(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        plain: dict[str, Any] = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
        sgd([parameter], [gradient], [None], gradient.is_sparse, foreach=False, lr=group["lr"], **plain)

    def _update_rows(
        self, table: Tensor, rows: NDArray[np.int64], gradients: NDArray[Any], group: dict[str, Any]
    ) -> None:
        from fastexp.optimizers import kernels

        kernels.sgd(table.detach().numpy(), rows, gradients, gradients.dtype.type(group["lr"]))
