"""When a model's optimized side uses its kernels: in training on the CPU. A GPU has cuDNN's and torch's."""

from typing import get_args

import torch
from torch import Tensor, nn

from fastexp.protocols import Side
from fastexp.support.errors import check_choice


def has_kernels(values: Tensor) -> bool:
    fits = values.is_cpu and values.dtype in (torch.float32, torch.float64)
    return fits and not torch.is_autocast_enabled("cpu") and not is_transformed()


def is_transformed() -> bool:
    """Return whether `torch.func.grad`, `vmap` or the like is running, whose tensors cannot be read."""
    return torch._C._are_functorch_transforms_active()


def are_hooked(*layers: nn.Module) -> bool:
    """Return whether any has a hook, as pruning and feature extraction add. It must then be called as it is."""
    return any(x._forward_pre_hooks or x._forward_hooks or x._backward_pre_hooks or x._backward_hooks for x in layers)


class FusedModel(nn.Module):
    """An implementation pair with one `state_dict`, whose sides differ only in the kernels that they train with."""

    def __init__(self, impl: Side) -> None:
        super().__init__()
        check_choice("impl", impl, get_args(Side))
        self.is_fused = impl == "optimized"

    @property
    def backend_used(self) -> str:
        """What the model has trained with: "numba" once any layer has run a kernel, or else "torch"."""
        return "numba" if any(getattr(layer, "fused_with", None) for layer in self.modules()) else "torch"
