"""The deep learning recommendation model (Naumov et al., 2019, arXiv:1906.00091)."""

import math
from collections.abc import Sequence
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, get_args

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.backends import choose_table_backend
from fastexp.kernels.operators import Operator
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range

# DLRM's embeddings and interaction as in the paper: one table per column, and one batched matrix product.


class SeparateTables(nn.Module):
    backend_used = "torch"

    def __init__(self, table_sizes: Sequence[int], dim: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.empty(size, dim), freeze=False, sparse=True) for size in table_sizes
        )

    def forward(self, embedded: Tensor, ids: Tensor) -> Tensor:
        """Concatenate `embedded`, (B, D), with the pairwise dot products among it and the selected embedding rows."""
        rows = [table(column) for table, column in zip(self.tables, ids.T, strict=True)]
        vectors = torch.stack([embedded.to(rows[0].dtype) if rows else embedded, *rows], dim=1)
        dots = vectors @ vectors.transpose(1, 2)
        first, second = torch.triu_indices(dots.shape[1], dots.shape[2], offset=1, device=dots.device)
        return torch.cat([vectors[:, 0], dots[:, first, second]], dim=1)


# The optimized DLRM's look-up and pairwise products, as torch operators, which `torch.compile` keeps whole.


def _in_numba() -> Any:
    return import_module("fastexp.models.dlrm_numba")  # A GPU run need not load numba.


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


# DLRM's embedding tables joined into one, with the look-up and the interaction compiled for the CPU.
# One table means one sparse gradient and one update instead of 26. The compiled backward pass merges the gradients of
# repeated rows, so that neither clipping nor the optimizer has to. On other devices the same table runs through torch.


class JoinedTables(nn.Module):
    """A drop-in replacement for `SeparateTables`, with the same `state_dict` keys."""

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

    def forward(self, embedded: Tensor, ids: Tensor) -> Tensor:
        if ids.shape != (len(embedded), len(self.table_sizes)):
            raise ValueError(f"ids must have shape ({len(embedded)}, {len(self.table_sizes)}), not {tuple(ids.shape)}.")
        vectors, _ = LOOK_UP(embedded.to(self.weight.dtype), self.weight, ids, self.starts, self.sizes)
        if self.backend_used == "numba":
            features: Tensor = INTERACT(vectors)
            return features
        n = vectors.shape[1]
        first, second = torch.triu_indices(n, n, offset=1, device=vectors.device)
        return torch.cat([vectors[:, 0], (vectors @ vectors.mT).flatten(1).index_select(1, first * n + second)], dim=1)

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


class DLRM(nn.Module):
    """The deep learning recommendation model (Naumov et al., 2019), which predicts clicks from dense values and ids.

    A bottom MLP embeds the dense values, and each id selects a row of its column's embedding table. A top MLP maps the
    dense embedding and the dot products of all pairs of these vectors, in torchrec's order, to one logit. The embedding
    tables get sparse gradients.

    Args:
        table_sizes: The number of rows in the embedding table of each id column.
        n_dense: The number of dense features. With none, one learned vector takes the place of the bottom MLP.
        embedding_dim: The width of every embedding, and of the bottom MLP's output.
        bottom: The hidden widths of the bottom MLP.
        top: The hidden widths of the top MLP.
        impl: "reference" has one table per column. "optimized" joins them into one, and on the CPU compiles the
            lookup and the dot products. Both have the same `state_dict` and initial weights, and agree up to rounding.
    """

    heads = ("logit",)

    def __init__(
        self,
        table_sizes: Sequence[int],
        n_dense: int = 13,
        *,
        embedding_dim: int = 16,
        bottom: Sequence[int] = (64,),
        top: Sequence[int] = (64,),
        impl: Side = "optimized",
    ) -> None:
        super().__init__()
        check_choice("impl", impl, get_args(Side))
        check_range("embedding_dim", embedding_dim, at_least=1)
        for name, sizes in [("table_sizes", table_sizes), ("bottom", bottom), ("top", top)]:
            if any(not hasattr(size, "__index__") or size < 1 for size in sizes):
                raise ArgumentError(f"{name} must be positive integers, not {list(sizes)}.")
        _check_fits_in_memory(sum(table_sizes), embedding_dim)

        self.bottom = _mlp([n_dense, *bottom, embedding_dim]) if n_dense else _Constant(embedding_dim)
        self.top = _mlp([embedding_dim + len(table_sizes) * (len(table_sizes) + 1) // 2, *top, 1])[:-1]
        self.sparse = (JoinedTables if impl == "optimized" and len(table_sizes) else SeparateTables)(
            table_sizes, embedding_dim
        )
        with torch.no_grad():
            for table in self.sparse.state_dict().values():
                table.uniform_(-(len(table) ** -0.5), len(table) ** -0.5)

    @property
    def backend_used(self) -> str:
        """The backend of the embedding lookup and the dot products: "numba" or "torch"."""
        return self.sparse.backend_used

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        """Return the click logits, of shape (B,).

        Args:
            dense: (B, n_dense) float features.
            ids: (B, len(table_sizes)) integer indices, each into its column's embedding table.
        """
        embedded = self.bottom(dense)
        with torch.autocast(dense.device.type, enabled=False):  # Small products gain nothing from half precision.
            features = self.sparse(embedded, ids)
        logits: Tensor = self.top(features)[:, 0]
        return logits

    def as_reference(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Map weights or gradients, by name, to the reference's names and shapes, for `impl=checked` to compare."""
        return self.sparse.split(tensors, "sparse.") if isinstance(self.sparse, JoinedTables) else tensors


class _Constant(nn.Module):
    """Its dot products with the embeddings give each id a linear term."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.empty(dim).uniform_(-(dim**-0.5), dim**-0.5))

    def forward(self, dense: Tensor) -> Tensor:
        return self.vector.repeat(len(dense), 1)


def _mlp(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU(inplace=True))))


def _check_fits_in_memory(n_rows: int, embedding_dim: int) -> None:
    needed, total = 4 * n_rows * embedding_dim, psutil.virtual_memory().total
    if needed > total and torch.get_default_device().type == "cpu":
        raise InputError(
            f"{n_rows:,} embedding rows need {needed / 2**30:,.0f} GiB, but the machine has {total / 2**30:,.0f}. "
            "Remap the ids with a higher dataset.frequency_threshold, or cap them with dataset.id_modulus."
        )
