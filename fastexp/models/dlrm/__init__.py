"""The deep learning recommendation model (Naumov et al., 2019, arXiv:1906.00091)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import get_args

import psutil
import torch
from torch import Tensor, nn

from fastexp.models.dlrm.optimized import JoinedTables
from fastexp.models.dlrm.reference import SeparateTables
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range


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
