"""Sparse gradients of tables."""

import torch
from torch import Tensor


def is_merged(gradient: Tensor) -> bool:
    """Whether each row occurs once, in order. Autograd forgets that it does, but on the CPU it is quick to see."""
    if gradient.is_coalesced() or not gradient.is_cpu or gradient.sparse_dim() != 1:
        return gradient.is_coalesced()
    rows = gradient._indices()[0].numpy()
    return bool((rows[1:] > rows[:-1]).all())


def merged(gradient: Tensor) -> Tensor:
    """With the gradients of a repeated row added up."""
    return gradient._coalesced_(True) if is_merged(gradient) else gradient.coalesce()


def from_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """The rows must be distinct, in order, and inside the table."""
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)
