"""DLRM's embedding tables joined into one, with the look-up and the interaction compiled for the CPU.

One table means one sparse gradient and one update instead of 26. The compiled backward pass merges the gradients of
repeated rows, so that neither clipping nor the optimizer has to. On other devices the same table runs through torch.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fastexp.kernels.backends import choose_table_backend
from fastexp.models.dlrm.operators import INTERACT, LOOK_UP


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
