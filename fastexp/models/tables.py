"""The embedding tables of click models: one for each column, or all joined into one.

Both are called with `embedded` (B, D), `ids` and `bag_sizes`, and return the (B, 1 + tables, D) vectors, of which
`embedded` is the first.
"""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.backends import choose_table_backend
from fastexp.kernels.operators import Operator

NO_ID = -1


class SeparateTables(nn.Module):
    backend_used = "torch"

    def __init__(self, table_sizes: Sequence[int], dim: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.empty(size, dim), freeze=False, sparse=True) for size in table_sizes
        )

    def forward(self, embedded: Tensor, ids: Tensor, bag_sizes: Sequence[int] = ()) -> Tensor:
        if bag_sizes:
            columns = zip(self.tables, ids.split(list(bag_sizes), dim=1), strict=True)
            rows = [_eagerly(_sum_bags)(table.weight, slots) for table, slots in columns]
        else:
            rows = [table(column) for table, column in zip(self.tables, ids.T, strict=True)]
        return torch.stack([embedded.to(rows[0].dtype) if rows else embedded, *rows], dim=1)


def _sum_bags(weight: Tensor, slots: Tensor) -> Tensor:
    lengths = (slots != NO_ID).sum(1)
    return F.embedding_bag(slots[slots != NO_ID], weight, lengths.cumsum(0) - lengths, mode="sum", sparse=True)


def _eagerly(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep the function out of a compiled graph, since Inductor has no sparse gradients."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


# The joined table's look-up, as a torch operator, which `torch.compile` keeps whole.


def in_numba() -> Any:
    return import_module("fastexp.models.dlrm_numba")  # A GPU run need not load numba.


def _look_up(embedded: Tensor, weight: Tensor, ids: Tensor, starts: Tensor, sizes: Tensor) -> Any:
    """Return the (B, 1 + tables, D) vectors, of which `embedded` is the first; and their rows in the joined table."""
    if choose_table_backend("auto", weight) == "numba":
        return in_numba().look_up(embedded, weight, ids, starts, sizes)
    # Map an out-of-range id past the end of the joined table, so that torch rejects it without a host sync.
    rows = torch.where((ids >= 0) & (ids < sizes), ids + starts, len(weight)).contiguous()
    return torch.cat([embedded[:, None], F.embedding(rows, weight)], dim=1), rows


def _fake_look_up(
    embedded: Tensor, weight: Tensor, ids: Tensor, starts: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return weight.new_empty(ids.shape[0], 1 + ids.shape[1], weight.shape[1]), starts.new_empty(ids.shape)


def _keep_rows(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.n_rows = inputs[1].shape[0]


def _table_gradient(gradients: Tensor, rows: Tensor, n_rows: int) -> Any:
    shape = torch.Size([n_rows, gradients.shape[2]])
    if choose_table_backend("auto", gradients) == "numba":
        return in_numba().table_gradient(gradients, rows, shape)
    values = gradients[:, 1:].clone(memory_format=torch.contiguous_format).flatten(0, 1)
    return torch.sparse_coo_tensor(rows.reshape(1, -1).clone(), values, shape, check_invariants=False)


def _fake_table_gradient(gradients: Tensor, rows: Tensor, n_rows: int) -> Tensor:
    entries = rows.new_empty(1, 0), gradients.new_empty(0, gradients.shape[2])
    fake = torch.sparse_coo_tensor(*entries, (n_rows, gradients.shape[2]), check_invariants=False)
    if torch.compiler.is_compiling():
        # To tell whether a result has changed, Inductor compares offsets, and then storages, which a sparse one lacks.
        vars(fake)["storage_offset"] = lambda: math.nan
    return fake


TABLE_GRADIENT = Operator(
    "dlrm_look_up_backward",
    "(Tensor gradients, Tensor rows, SymInt n_rows) -> Tensor",
    _table_gradient,
    _fake_table_gradient,
)
LOOK_UP = Operator(
    "dlrm_look_up",
    "(Tensor embedded, Tensor weight, Tensor ids, Tensor starts, Tensor sizes) -> (Tensor, Tensor)",
    _look_up,
    _fake_look_up,
    _keep_rows,
    differentiate=lambda ctx, upstream: (upstream[:, 0], TABLE_GRADIENT(upstream, *ctx.saved_tensors, ctx.n_rows)),
)


class _SumJoinedBags(torch.autograd.Function):
    """Sums `weight[rows]` into `n_bags` bags, given the bag of each row in ascending order."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, bags: Tensor, n_bags: int) -> Tensor:
        ctx.save_for_backward(rows, bags)
        ctx.shape = weight.shape
        offsets = torch.searchsorted(bags, torch.arange(n_bags, device=bags.device))
        return F.embedding_bag(rows, weight.detach(), offsets, mode="sum")

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        rows, bags = ctx.saved_tensors
        if choose_table_backend("auto", upstream) == "numba":  # It makes no copy of a bag's gradient for each id.
            gradient = in_numba().sum_by_row(rows.numpy(), upstream.detach(), ctx.shape, bags.numpy())
        else:
            gradient = torch.sparse_coo_tensor(rows[None].clone(), upstream[bags], ctx.shape, check_invariants=False)
        return gradient, None, None, None


class JoinedTables(nn.Module):
    """A drop-in replacement for `SeparateTables`, with the same `state_dict` keys.

    One table means one sparse gradient and one update instead of 26. On the CPU, the compiled backward pass merges the
    gradients of repeated rows, so that neither clipping nor the optimizer has to.
    """

    starts: Tensor
    sizes: Tensor

    def __init__(self, table_sizes: Sequence[int], dim: int) -> None:
        super().__init__()
        self.table_sizes = [int(size) for size in table_sizes]
        self.weight = nn.Parameter(torch.empty(sum(self.table_sizes), dim))
        self.register_buffer("starts", torch.tensor([0, *accumulate(self.table_sizes[:-1])]), persistent=False)
        self.register_buffer("sizes", torch.tensor(self.table_sizes), persistent=False)

    @property
    def backend_used(self) -> str:
        return choose_table_backend("auto", self.weight)

    def forward(self, embedded: Tensor, ids: Tensor, bag_sizes: Sequence[int] = ()) -> Tensor:
        check_ids(ids, len(embedded), len(self.table_sizes), bag_sizes)
        embedded = embedded.to(self.weight.dtype)
        if bag_sizes:
            return torch.cat([embedded[:, None], _eagerly(self._sum_bags)(ids, bag_sizes)], dim=1)
        vectors: Tensor = LOOK_UP(embedded, self.weight, ids, self.starts, self.sizes)[0]
        return vectors

    def _sum_bags(self, ids: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        n_samples = len(ids)
        tables = torch.repeat_interleave(torch.tensor(bag_sizes)).to(ids.device)
        samples, slots = (ids != NO_ID).nonzero(as_tuple=True)
        ids, tables = ids[samples, slots], tables[slots]
        rows = torch.where((ids >= 0) & (ids < self.sizes[tables]), ids + self.starts[tables], len(self.weight))
        n_tables = len(bag_sizes)
        sums: Tensor = _SumJoinedBags.apply(self.weight, rows, samples * n_tables + tables, n_samples * n_tables)
        return sums.view(n_samples, n_tables, -1)

    def split(self, tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Return `tensors` with the joined table's entry replaced by one view per table."""
        others = {name: tensor for name, tensor in tensors.items() if name != f"{prefix}weight"}
        if len(others) == len(tensors):
            return tensors
        joined = tensors[f"{prefix}weight"]
        narrow = joined.narrow_copy if joined.is_sparse else joined.narrow
        spans = zip(self._names(prefix), accumulate(self.table_sizes, initial=0), self.table_sizes, strict=False)
        return others | {name: narrow(0, start, size) for name, start, size in spans}

    def _names(self, prefix: str) -> list[str]:
        return [f"{prefix}tables.{k}.weight" for k in range(len(self.table_sizes))]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(self.split({f"{prefix}weight": self.weight if keep_vars else self.weight.detach()}, prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _, _, missing_keys, unexpected_keys, errors = arguments
        tables = self.split({f"{prefix}weight": self.weight.detach()}, prefix)
        unexpected_keys += [name for name in state_dict if name.startswith(prefix) and name not in tables]
        for name, table in tables.items():
            if name not in state_dict:
                missing_keys.append(name)
            elif state_dict[name].shape != table.shape:
                errors.append(f"size mismatch for {name}: {tuple(state_dict[name].shape)} for {tuple(table.shape)}.")
            else:
                table.copy_(state_dict[name])


def check_ids(ids: Tensor, n_samples: int, n_tables: int, bag_sizes: Sequence[int]) -> None:
    if bag_sizes and len(bag_sizes) != n_tables:
        raise ValueError(f"bag_sizes must have a number for each of the {n_tables} tables, not {list(bag_sizes)}.")
    shape = n_samples, sum(bag_sizes) or n_tables
    if ids.shape != shape:
        raise ValueError(f"ids must have shape {shape}, not {tuple(ids.shape)}.")


def first_values_bound(n_rows: int) -> float:
    """Return b such that a table starts uniform in [-b, b), as in facebookresearch/dlrm."""
    return float(n_rows**-0.5)
