"""Matrix products by oneDNN. On AMD's processors MKL leaves AVX-512 unused, and so takes up to twice as long."""

from functools import cache

import torch
from torch import Tensor

from fastexp.support.machine import hardware

ROW_STEP = 64
"""Callers pad a varying number of rows to a multiple of this, since oneDNN compiles and keeps code for each shape."""


def prefers_onednn(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled) and _mkl_is_slow()


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, without a gradient. `right` may be transposed at no cost."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return result


@cache
def _mkl_is_slow() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in hardware()["cpu"]
