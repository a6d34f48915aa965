"""Which fast form of a pair runs on which device."""

import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Literal, get_args

import torch

from fastexp.support.errors import ArgumentError, check_choice

Backend = Literal["auto", "numba", "torch", "triton"]
BackendWithoutTriton = Literal["auto", "numba", "torch"]
ChosenBackend = Literal["numba", "torch", "triton"]


def choose_backend(backend: Backend, device: torch.device) -> ChosenBackend:
    """What "auto" means on `device`. A back end that was asked for by name runs, or is refused."""
    if backend == "auto":
        return "numba" if device.type == "cpu" else "torch"  # Triton's kernels have yet to pass their tests on a GPU.
    check_choice("backend", backend, get_args(Backend))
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
