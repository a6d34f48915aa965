"""When a model's optimized side uses its kernels: in training on the CPU. A GPU has cuDNN's and torch's."""

from typing import get_args

import torch
from torch import Tensor, nn

from fastexp.protocols import Side
from fastexp.support.errors import check_choice


def has_kernels(values: Tensor) -> bool:
    return values.is_cpu and values.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")


class FusedModel(nn.Module):
    """An implementation pair with one `state_dict`, whose sides differ only in the kernels that they train with."""

    def __init__(self, impl: Side) -> None:
        super().__init__()
        check_choice("impl", impl, get_args(Side))
        self.is_fused = impl == "optimized"

    @property
    def backend_used(self) -> str:
        """What the model trains with: "numba" or "torch"."""
        return "numba" if self.is_fused and has_kernels(next(self.parameters())) else "torch"
