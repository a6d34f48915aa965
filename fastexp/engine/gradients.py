"""Gradient clipping that also takes the sparse gradients of tables, which torch's own refuses."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fastexp.support.sparse import merged


def clip_gradients(parameters: Iterable[nn.Parameter], max_norm: float | None) -> float:
    """Scale the gradients down to `max_norm`, if that is set, and return their norm from before."""
    values: list[Tensor] = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = merged(parameter.grad)  # Repeated rows add up before they are squared.
            values.append(parameter.grad.values())
        elif parameter.grad is not None:
            values.append(parameter.grad)
    norm = float(nn.utils.get_total_norm(values))
    if max_norm is not None and norm > max_norm:
        torch._foreach_mul_(values, max_norm / norm)
    return norm
