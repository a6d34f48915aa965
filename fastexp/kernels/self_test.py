"""Triton's kernels prove themselves on each GPU before they are used there.

A module of kernels has `self_test(device)`, which raises if they disagree with the reference. Only a pass is
remembered, since a failure may be due to something that can be installed, such as a C compiler.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from fastexp.support.files import digest_file, digest_json
from fastexp.support.machine import default_cache_dir

RECEIPTS = "self-tests"


@cache
def problem_of(kernels: str, device: torch.device) -> str | None:
    """Why the module of that name cannot be used on the device, or None if it can."""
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
