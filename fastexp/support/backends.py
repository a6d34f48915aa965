"""Which fast form of a pair runs on which device."""

import os
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from typing import Literal, get_args

import torch

from fastexp.support.errors import ArgumentError, check_choice

Backend = Literal["auto", "numba", "torch", "triton"]
BackendWithoutTriton = Literal["auto", "numba", "torch"]
ChosenBackend = Literal["numba", "torch", "triton"]
TRITON_FROM_CAPABILITY = (8, 0)


def choose_backend(backend: Backend, device: torch.device, *, has_triton: bool = True) -> ChosenBackend:
    """What "auto" means on `device`. A back end that was asked for by name runs, or is refused."""
    check_choice("backend", backend, get_args(Backend))
    if backend == "auto":
        return "numba" if device.type == "cpu" else "triton" if has_triton and _triton_suits(device) else "torch"
    if backend == "numba" and device.type != "cpu":
        raise ArgumentError(f"backend 'numba' needs tensors on the CPU, but they are on {device}. Use 'auto'.")
    if backend == "triton":
        if not _triton_is_installed():
            raise ArgumentError("backend 'triton' needs Triton, the extra `triton` of fastexp: pip install triton")
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ArgumentError(
                f"backend 'triton' needs tensors on a GPU, but they are on {device}. "
                "Use 'auto', or set TRITON_INTERPRET=1 to have the kernels interpreted."
            )
    return backend


@cache
def _triton_is_installed() -> bool:
    return "triton" in sys.modules or find_spec("triton") is not None


@cache
def _triton_suits(device: torch.device) -> bool:
    """The kernels are tested for NVIDIA's cards only, and Triton builds its launchers with a C compiler."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= TRITON_FROM_CAPABILITY
        and _triton_is_installed()
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    )
