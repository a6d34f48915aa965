"""The tables of click models as TorchRec's EmbeddingBagCollection, on `meta`, for the engine to shard and fill."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from fastexp.models.tables import NO_ID, check_ids, first_values_bound


class TorchRecTables(nn.Module):
    """A drop-in replacement for `SeparateTables`, with the same `state_dict` keys."""

    backend_used = "torchrec"

    def __init__(self, table_sizes: Sequence[int], dim: int) -> None:
        super().__init__()
        self._names = list(map(str, range(len(table_sizes))))
        configs = [
            EmbeddingBagConfig(
                name=name,
                feature_names=[name],
                num_embeddings=int(size),
                embedding_dim=dim,
                weight_init_min=-first_values_bound(size),
                weight_init_max=first_values_bound(size),
            )
            for name, size in zip(self._names, table_sizes, strict=True)
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.register_state_dict_post_hook(_drop_torchrecs_names)

    def forward(self, embedded: Tensor, ids: Tensor, bag_sizes: Sequence[int] = ()) -> Tensor:
        check_ids(ids, len(embedded), len(self._names), bag_sizes)
        if bag_sizes:
            columns = ids.split(list(bag_sizes), dim=1)
            values = torch.cat([slots[slots != NO_ID] for slots in columns])
            lengths = torch.cat([(slots != NO_ID).sum(1, dtype=torch.int32) for slots in columns])
        else:
            values, lengths = ids.T.flatten(), ids.new_ones(ids.numel(), dtype=torch.int32)
        pooled = self.tables(KeyedJaggedTensor(self._names, values, lengths=lengths, stride=len(ids)))
        if pooled.keys() != self._names:  # They come in the order of their kinds of sharding, and of their ranks.
            by_name = pooled.to_dict()
            return torch.stack([embedded.float(), *(by_name[name] for name in self._names)], dim=1)
        return torch.cat([embedded.float(), pooled.values()], dim=1).view(len(ids), -1, embedded.shape[1])


def _drop_torchrecs_names(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    inner = f"{prefix}tables.embedding_bags."
    for name in [name for name in state_dict if name.startswith(inner)]:
        state_dict[f"{prefix}tables.{name.removeprefix(inner)}"] = state_dict.pop(name)
