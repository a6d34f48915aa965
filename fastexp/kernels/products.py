"""Matrix products by oneDNN. On AMD's processors MKL leaves AVX-512 unused, and so takes up to twice as long."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.support.machine import hardware

ROW_STEP = 64
"""Callers pad a varying number of rows to a multiple of this, since oneDNN compiles and keeps code for each shape."""


def prefers_onednn(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled) and _mkl_is_slow()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias`, without a gradient. `right` may be transposed at no cost."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return result


class Linear(torch.autograd.Function):
    """`F.linear`, with its gradients."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = _padded_rows(values)
        ctx.save_for_backward(rows, weight)
        # A slice would be a view, which autograd forbids a later ReLU to change in place.
        return product(rows, weight.T, bias).resize_(*values.shape[:-1], len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        given = _padded_rows(upstream)
        of_values = product(given, weight).resize_(*upstream.shape[:-1], weight.shape[1])
        # The left factor is copied, so it is the narrower one.
        of_weight = product(rows.T, given).T if rows.shape[1] < given.shape[1] else product(given.T, rows)
        return of_values, of_weight, given.sum(0) if ctx.needs_input_grad[2] else None


def _padded_rows(values: Tensor) -> Tensor:
    rows = values.reshape(-1, values.shape[-1])
    n_missing = -len(rows) % ROW_STEP
    return torch.cat([rows, rows.new_zeros(n_missing, rows.shape[1])]) if n_missing else rows


@cache
def _mkl_is_slow() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in hardware()["cpu"]
