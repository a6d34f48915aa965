"""Sparse gradients of tables."""

import torch
from torch import Tensor


def is_table_gradient(gradient: Tensor) -> bool:
    return gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1


def is_merged(gradient: Tensor) -> bool:
    """Whether each row occurs once, in order. Autograd forgets that it does, but on the CPU it is quick to see."""
    if gradient.is_coalesced() or not gradient.is_cpu or gradient.sparse_dim() != 1:
        return gradient.is_coalesced()
    rows = gradient._indices()[0].numpy()
    return bool((rows[1:] > rows[:-1]).all())


def merged(gradient: Tensor) -> Tensor:
    """With the gradients of a repeated row added up. On a GPU the host would wait to learn how many rows are left."""
    return gradient._coalesced_(True) if is_merged(gradient) else gradient.coalesce()


def totals_among_zeros(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Merging with no such wait: each row's total once, in a tensor of the values' shape; and where each value went."""
    rows, values = gradient._indices()[0].contiguous(), gradient._values()
    slots = torch.searchsorted(rows.sort().values, rows)
    return torch.zeros_like(values).index_put_((slots,), values, accumulate=True), slots


def totals_in_place_of_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The rows as they are, repeats included, each with the total of its gradients."""
    totals, slots = totals_among_zeros(gradient)
    return gradient._indices()[0], totals[slots]


def from_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """The rows must be distinct, in order, and inside the table."""
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)
