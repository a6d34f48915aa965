"""Matrix products by oneDNN. On AMD's processors MKL leaves AVX-512 unused, and so takes up to twice as long."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.support.machine import hardware

ROW_STEP = 64
"""Callers pad a varying number of rows to a multiple of this, since oneDNN compiles and keeps code for each shape."""
CHUNK_ROWS = 1024
"""A linear layer takes at most so many at once, which bounds its shapes, and so the memory that they hold."""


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
        ctx.save_for_backward(values, weight)  # Not padded, since other layers may keep the same tensor.
        return _joined([product(rows, weight.T, bias) for rows in _chunks(values)], values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        values, weight = ctx.saved_tensors
        of_values, of_weight = [], torch.zeros_like(weight)
        for rows, given in zip(_chunks(values), _chunks(upstream), strict=True):
            of_values.append(product(given, weight))
            # The left factor is copied, so it is the narrower one.
            of_weight += product(rows.T, given).T if rows.shape[1] < given.shape[1] else product(given.T, rows)
        of_bias = upstream.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[2] else None
        return _joined(of_values, values), of_weight, of_bias


def _chunks(values: Tensor) -> list[Tensor]:
    *whole, last = values.reshape(-1, values.shape[-1]).split(CHUNK_ROWS)
    n_missing = -len(last) % ROW_STEP
    return [*whole, torch.cat([last, last.new_zeros(n_missing, last.shape[1])]) if n_missing else last]


def _joined(chunks: list[Tensor], like: Tensor) -> Tensor:
    rows = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
    # A slice would be a view, which autograd forbids a later ReLU to change in place.
    return rows.resize_(*like.shape[:-1], rows.shape[1])


@cache
def _mkl_is_slow() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in hardware()["cpu"]
