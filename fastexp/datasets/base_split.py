"""The base class of splits, which makes one that reads whole batches a torch Dataset."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import default_collate_fn_map

from fastexp.support.trees import map_leaves

Batch = TypeVar("Batch", bound=type)


class BaseSplit(Dataset[Any]):
    """A `Split` that is also a map-style torch Dataset. A subclass implements `__len__` and `read`.

    An item is a batch without its first dimension. A DataLoader reads each of its batches by one call of `read`, with
    seeds from torch's global generator, so augmentation follows `torch.manual_seed` and differs between workers.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> Any:
        """Return a whole batch, as `Split.read` does."""

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        rows = np.fromiter(map(operator.index, indices), np.int64)
        if len(outside := rows[(rows < -len(self)) | (rows >= len(self))]):
            raise IndexError(f"There is no item {outside[0]} in a split of {len(self):,}.")
        seeds = torch.empty(len(rows), dtype=torch.int64, device="cpu").random_().numpy().view(np.uint64)
        return _Items(self.read(rows % len(self), seeds), len(rows))


def collated_whole(batch_type: Batch) -> Batch:
    """Have torch's default collate function hand on a batch as it was read, instead of stacking its items anew.

    Items from several reads, as those of a ConcatDataset are, go to the class's `of_items`.
    """
    join: Callable[[Sequence[Any]], Any] = batch_type.of_items  # type: ignore[attr-defined]
    default_collate_fn_map[batch_type] = lambda items, **_: items.batch if isinstance(items, _Items) else join(items)
    return batch_type


@dataclass(frozen=True)
class _Items(Sequence[Any]):
    """A batch's items, made on demand: for 2,048 rows of a click log, all would take longer than reading them."""

    batch: Any
    n_items: int

    def __len__(self) -> int:
        return self.n_items

    def __getitem__(self, key: Any) -> Any:
        if isinstance(rows := range(self.n_items)[key], range):
            return [self[row] for row in rows]
        if hasattr(self.batch, "item_at"):
            return self.batch.item_at(rows)
        return map_leaves(Tensor, lambda values: values[rows], self.batch)
