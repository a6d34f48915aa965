"""Which backend of an optimized implementation runs on which device."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

import torch

from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice
from fastexp.support.files import digest_file, digest_json
from fastexp.support.machine import default_cache_dir
from fastexp.support.terminal import log

# Triton's kernels prove themselves on each GPU before they are used there.
# A module of kernels has `self_test(device)`, which raises if they disagree with the reference. Only a pass is
# remembered, since a failure may be due to something that can be installed, such as a C compiler.

RECEIPTS = "self-tests"


@cache
def problem_of(kernels: str, device: torch.device) -> str | None:
    """Say why the module of that name cannot be used on the device, or None if it can."""
    try:
        module = import_module(kernels)
        if (receipt := _receipt(module, device)).exists():
            return None
        with ThreadPoolExecutor(1) as fresh:  # A new thread has none of the caller's autocast, no_grad or other modes.
            fresh.submit(module.self_test, device).result()
    except ImportError as error:
        return f"Triton cannot be imported ({error}). It is the extra `triton` of fastexp: pip install triton"
    except Exception as error:
        return (
            f"its Triton kernels failed their self-test ({type(error).__name__}: {' '.join(str(error).split()):.300})"
        )
    with suppress(OSError):  # With a read-only cache, each process tests them.
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    return None


def _receipt(module: ModuleType, device: torch.device) -> Path:
    import triton

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    versions = torch.__version__, torch.version.cuda, triton.__version__
    return default_cache_dir() / RECEIPTS / digest_json([card, versions, digest_file(Path(module.__file__ or ""))])


Backend = Literal["auto", "numba", "torch", "triton"]
BackendWithoutTriton = Literal["auto", "numba", "torch"]
ChosenBackend = Literal["numba", "torch", "triton"]


def check_backend(impl: str, backend: str, known: Any = Backend) -> None:
    """Raise if `impl` is unknown, or if `backend` is not a member of the Literal type `known`."""
    check_choice("impl", impl, get_args(Side))
    check_choice("backend", backend, get_args(known))


def choose_backend(
    impl: Side, backend: Backend, device: torch.device, known: Any = Backend, *, kernels: str | None = None
) -> ChosenBackend:
    """Return the backend to run on `device`. An explicit choice that cannot run raises, and never falls back.

    `kernels` names the component's module of Triton kernels, if it has one. They run once they pass their self-test.
    """
    check_backend(impl, backend, known)
    if impl == "reference":
        return "torch"
    if kernels and backend in ("auto", "triton") and is_nvidia(device):
        if not (problem := problem_of(kernels, device)):
            return "triton"
        if backend == "triton":
            raise ArgumentError(f"backend 'triton' cannot be used on {device}: {problem}.")
        _warn_once(f"{kernels.rpartition('.')[0]} falls back on its far slower torch backend: {problem}.")
        return "torch"
    if backend == "auto":
        return "numba" if device.type == "cpu" else "torch"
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


def choose_table_backend(backend: Backend, table: torch.Tensor, kernels: str | None = None) -> ChosenBackend:
    """Choose the backend for an embedding table. Half-precision tables use torch, since numba lacks those dtypes."""
    chosen = choose_backend("optimized", backend, table.device, kernels=kernels)
    return "torch" if chosen == "numba" and table.dtype not in (torch.float32, torch.float64) else chosen


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


@cache
def _triton_is_installed() -> bool:
    return "triton" in sys.modules or find_spec("triton") is not None
