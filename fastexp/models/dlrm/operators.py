"""The optimized DLRM's look-up and pairwise products, as torch operators, which `torch.compile` keeps whole."""

import math
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.kernels.backends import choose_table_backend
from fastexp.kernels.operators import Operator


def _in_numba() -> Any:
    return import_module("fastexp.models.dlrm.in_numba")  # A GPU run need not load numba.


def _look_up(embedded: Tensor, weight: Tensor, ids: Tensor, starts: Tensor, sizes: Tensor) -> Any:
    """Return the (B, 1 + tables, D) vectors, of which `embedded` is the first; and their rows in the joined table."""
    if choose_table_backend("auto", weight) == "numba":
        return _in_numba().look_up(embedded, weight, ids, starts, sizes)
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
        return _in_numba().table_gradient(gradients, rows, shape)
    values = gradients[:, 1:].clone(memory_format=torch.contiguous_format).flatten(0, 1)
    return torch.sparse_coo_tensor(rows.reshape(1, -1).clone(), values, shape, check_invariants=False)


def _fake_table_gradient(gradients: Tensor, rows: Tensor, n_rows: int) -> Tensor:
    entries = rows.new_empty(1, 0), gradients.new_empty(0, gradients.shape[2])
    fake = torch.sparse_coo_tensor(*entries, (n_rows, gradients.shape[2]), check_invariants=False)
    if torch.compiler.is_compiling():
        # To tell whether a result has changed, Inductor compares offsets, and then storages, which a sparse one lacks.
        vars(fake)["storage_offset"] = lambda: math.nan
    return fake


def _fake_features(vectors: Tensor) -> Tensor:
    n_rows, n_vectors, dim = vectors.shape
    return vectors.new_empty(n_rows, dim + n_vectors * (n_vectors - 1) // 2)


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
VECTORS_GRADIENT = Operator(
    "dlrm_interact_backward",
    "(Tensor upstream, Tensor vectors) -> Tensor",
    lambda upstream, vectors: _in_numba().differentiate(upstream, vectors),
    fake=lambda upstream, vectors: vectors.new_empty(vectors.shape),
)
INTERACT = Operator(
    "dlrm_interact",
    "(Tensor vectors) -> Tensor",
    lambda vectors: _in_numba().interact(vectors),
    _fake_features,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    differentiate=lambda ctx, upstream: (VECTORS_GRADIENT(upstream, *ctx.saved_tensors),),
)
