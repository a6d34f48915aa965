"""Sparse gradients of embedding tables."""

import torch
from torch import Tensor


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
