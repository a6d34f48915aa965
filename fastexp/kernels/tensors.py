"""Tensors as kernels need them: the dtype to accumulate in, large buffers, and sparse gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The dtype in which losses are accumulated.


def working_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype of `values`, promoted to at least float32."""
    return torch.promote_types(values.dtype, torch.float32)


# Large tensors that are cheap to write for the first time.

HUGE_FROM_BYTES = 1 << 22


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Allocate a contiguous tensor. On the CPU, use NumPy, which asks Linux for huge pages and so saves page faults."""
    if not like.is_cpu or math.prod(shape) * like.element_size() < HUGE_FROM_BYTES:
        return like.new_empty(shape)
    memory = np.empty(math.prod(shape) * like.element_size(), np.uint8)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)  # Checks refuse `view(dtype)` in float64.


def as_array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().contiguous().numpy()


# Sparse gradients of embedding tables.


def is_table_gradient(gradient: Tensor) -> bool:
    return gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1


def is_merged(gradient: Tensor) -> bool:
    """Return whether the gradient is coalesced. Autograd drops that flag, so on the CPU the indices are checked."""
    if gradient.is_coalesced() or not gradient.is_cpu or gradient.sparse_dim() != 1:
        return gradient.is_coalesced()
    rows = gradient._indices()[0].numpy()
    return bool((rows[1:] > rows[:-1]).all())


def merged(gradient: Tensor) -> Tensor:
    """Return the coalesced gradient. On a GPU this syncs with the host, which must learn the number of rows."""
    return gradient._coalesced_(True) if is_merged(gradient) else gradient.coalesce()


def totals_among_zeros(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Coalesce without a host sync. Return each row's sum once, zero-padded to the values' shape, and their slots."""
    rows, values = gradient._indices()[0].contiguous(), gradient._values()
    slots = torch.searchsorted(rows.sort().values, rows)
    return torch.zeros_like(values).index_put_((slots,), values, accumulate=True), slots


def totals_in_place_of_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices, duplicates included, and for each the sum of all of that row's gradients."""
    totals, slots = totals_among_zeros(gradient)
    return gradient._indices()[0], totals[slots]


def from_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Build a coalesced sparse gradient. `rows` must be distinct, sorted and in range; this is not checked."""
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


def own_part(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a weight that FSDP2 has sharded, or any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
