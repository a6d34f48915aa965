"""DLRM's embeddings and interaction as in the paper: one table per column, and one batched matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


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
