"""Click models: DLRM (Naumov et al., 2019, arXiv:1906.00091) and MLPerf's DLRM-DCNv2 (arXiv:2008.13535)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, get_args

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.backends import choose_table_backend
from fastexp.kernels.operators import Operator
from fastexp.models.tables import JoinedTables, SeparateTables, first_values_bound, in_numba
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range, needing_extra


class ClickModel(nn.Module):
    """A bottom MLP and embedding tables give vectors. A top MLP maps their `interaction` to one logit."""

    heads = ("logit",)

    def __init__(
        self,
        table_sizes: Sequence[int],
        n_dense: int,
        dim: int,
        bottom: Sequence[int],
        top: Sequence[int],
        impl: Side,
        sharded_tables: bool,
        interaction: Callable[[int], Any],
    ) -> None:
        # `interaction` is given the number of vectors, and has the `n_features` that it returns.
        super().__init__()
        check_choice("impl", impl, get_args(Side))
        check_range("embedding_dim", dim, at_least=1)
        for name, sizes in [("table_sizes", table_sizes), ("bottom", bottom), ("top", top)]:
            if any(not hasattr(size, "__index__") or size < 1 for size in sizes):
                raise ArgumentError(f"{name} must be positive integers, not {list(sizes)}.")

        self.bottom = _mlp([n_dense, *bottom, dim]) if n_dense else _Constant(dim)
        self.interaction = interaction(1 + len(table_sizes))
        self.top = _mlp([self.interaction.n_features, *top, 1])[:-1]
        # The tables draw their values last, as sharded ones do once they have their places.
        self.sparse: Any
        if sharded_tables and len(table_sizes):
            with needing_extra("torchrec", "trainer.shard"):
                from fastexp.models.tables_torchrec import TorchRecTables

            self.sparse = TorchRecTables(table_sizes, dim)
            return
        _check_fits_in_memory(sum(table_sizes), dim)
        self.sparse = (JoinedTables if impl == "optimized" and len(table_sizes) else SeparateTables)(table_sizes, dim)
        with torch.no_grad():
            for table in self.sparse.state_dict().values():
                table.uniform_(-first_values_bound(len(table)), first_values_bound(len(table)))

    @property
    def backend_used(self) -> str:
        """The backend of the embedding lookup: "numba", "torch" or "torchrec"."""
        return str(self.sparse.backend_used)

    def forward(self, dense: Tensor, ids: Tensor, bag_sizes: Sequence[int] = ()) -> Tensor:
        """Return the click logits, of shape (B,).

        Args:
            dense: (B, n_dense) float features.
            ids: (B, len(table_sizes)) integer indices, each into its column's embedding table.
            bag_sizes: For multi-hot columns. `ids` is then (B, sum(bag_sizes)), with so many slots for each table.
                The rows that a table's slots select are summed, and -1 selects none.
        """
        embedded = self.bottom(dense)
        with torch.autocast(dense.device.type, enabled=False):
            vectors = self.sparse(embedded, ids, bag_sizes)
        logits: Tensor = self.top(self.interaction(vectors))[:, 0]
        return logits

    def as_reference(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Map weights or gradients, by name, to the reference's names and shapes, for `impl=checked` to compare."""
        return self.sparse.split(tensors, "sparse.") if isinstance(self.sparse, JoinedTables) else tensors


class DLRM(ClickModel):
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
        sharded_tables: Set by `trainer.shard`. The tables are then TorchRec's, on `meta`, for the engine to shard.
    """

    def __init__(
        self,
        table_sizes: Sequence[int],
        n_dense: int = 13,
        *,
        embedding_dim: int = 16,
        bottom: Sequence[int] = (64,),
        top: Sequence[int] = (64,),
        impl: Side = "optimized",
        sharded_tables: bool = False,
    ) -> None:
        interaction = partial(PairwiseDots, dim=embedding_dim, impl=impl)
        super().__init__(table_sizes, n_dense, embedding_dim, bottom, top, impl, sharded_tables, interaction)


class DCN(ClickModel):
    """DLRM-DCNv2, as in MLPerf and torchrec's `DLRM_DCN`: DLRM with low-rank cross layers in place of the dot products.

    With x₀ the concatenated vectors, each layer maps x to x₀ ⊙ (W V x + b) + x. Other arguments are those of `DLRM`.

    Args:
        cross_layers: The number of cross layers.
        cross_rank: The rows of each V.
        impl: "optimized" joins the tables into one, and fuses each layer's bias, product and sum.
    """

    def __init__(
        self,
        table_sizes: Sequence[int],
        n_dense: int = 13,
        *,
        embedding_dim: int = 16,
        bottom: Sequence[int] = (64,),
        top: Sequence[int] = (64,),
        cross_layers: int = 3,
        cross_rank: int = 64,
        impl: Side = "optimized",
        sharded_tables: bool = False,
    ) -> None:
        check_range("cross_layers", cross_layers, at_least=1)
        check_range("cross_rank", cross_rank, at_least=1)
        interaction = partial(CrossLayers, dim=embedding_dim, n_layers=cross_layers, rank=cross_rank, impl=impl)
        super().__init__(table_sizes, n_dense, embedding_dim, bottom, top, impl, sharded_tables, interaction)


class CrossLayers(nn.Module):
    def __init__(self, n_vectors: int, dim: int, n_layers: int, rank: int, impl: Side) -> None:
        super().__init__()
        self.n_features, self._is_fused = n_vectors * dim, impl == "optimized"
        shape = self.n_features, rank
        self.w = nn.ParameterList(nn.init.xavier_normal_(torch.empty(shape)) for _ in range(n_layers))
        self.v = nn.ParameterList(nn.init.xavier_normal_(torch.empty(shape[::-1])) for _ in range(n_layers))
        self.b = nn.ParameterList(torch.zeros(self.n_features) for _ in range(n_layers))

    def forward(self, vectors: Tensor) -> Tensor:
        x = first = vectors.flatten(1)
        for w, v, b in zip(self.w, self.v, self.b, strict=True):
            if self._is_fused:
                x = torch.addcmul(x, first, F.linear(F.linear(x, v), w, b))
            else:
                x = first * (x @ v.T @ w.T + b) + x
        return x


class PairwiseDots(nn.Module):
    """Returns the first of the (B, n, D) vectors, followed by the dot products of all pairs."""

    def __init__(self, n_vectors: int, dim: int, impl: Side) -> None:
        super().__init__()
        self.n_features, self._is_reference = dim + n_vectors * (n_vectors - 1) // 2, impl == "reference"

    def forward(self, vectors: Tensor) -> Tensor:
        n = vectors.shape[1]
        if not self._is_reference and n > 1 and choose_table_backend("auto", vectors) == "numba":
            features: Tensor = INTERACT(vectors)
            return features
        with torch.autocast(vectors.device.type, enabled=False):  # Small products gain nothing from half precision.
            dots = vectors @ vectors.mT
            first, second = torch.triu_indices(n, n, offset=1, device=vectors.device)
            pairs = (
                dots[:, first, second] if self._is_reference else dots.flatten(1).index_select(1, first * n + second)
            )
            return torch.cat([vectors[:, 0], pairs], dim=1)


def _fake_features(vectors: Tensor) -> Tensor:
    n_rows, n_vectors, dim = vectors.shape
    return vectors.new_empty(n_rows, dim + n_vectors * (n_vectors - 1) // 2)


VECTORS_GRADIENT = Operator(
    "dlrm_interact_backward",
    "(Tensor upstream, Tensor vectors) -> Tensor",
    lambda upstream, vectors: in_numba().differentiate(upstream, vectors),
    fake=lambda upstream, vectors: vectors.new_empty(vectors.shape),
)
INTERACT = Operator(
    "dlrm_interact",
    "(Tensor vectors) -> Tensor",
    lambda vectors: in_numba().interact(vectors),
    _fake_features,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    differentiate=lambda ctx, upstream: (VECTORS_GRADIENT(upstream, *ctx.saved_tensors),),
)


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
