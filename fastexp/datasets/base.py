"""The base classes of splits and of tasks, which need torch."""

import operator
from abc import abstractmethod
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import default_collate_fn_map

from fastexp.protocols import Monitor
from fastexp.storage.bucket import BlockStore
from fastexp.support.errors import InputError
from fastexp.support.trees import map_leaves

# The base class of splits, which makes one that reads whole batches a torch Dataset.

Batch = TypeVar("Batch", bound=type)


class BaseSplit(Dataset[Any]):
    """A `Split` that is also a map-style torch Dataset. A subclass implements `__len__` and `read`.

    An item is a batch without its first dimension. A DataLoader reads each of its batches by one call of `read`, with
    seeds from torch's global generator, so augmentation follows `torch.manual_seed` and differs between workers.
    """

    blocks: BlockStore | None = None
    """The store's `blocks`. A subclass that sets it also has `places(indices)`, the blocks that those items need."""

    @property
    def prefetching(self) -> Any:
        return self._prefetching if self.blocks else None

    def _prefetching(self, batches: Iterable[Any], indices_of: Any, share: float, lag: int) -> Iterator[Any]:
        def places_of(batch: Any) -> Any:
            indices = indices_of(batch)
            return self.places(indices) if len(indices) else ()  # type: ignore[attr-defined]

        assert self.blocks
        return self.blocks.prefetching(batches, places_of, share=share, lag=lag)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> Any:
        """Return a whole batch, as `Split.read` does."""

    def __getitem__(self, index: int | slice | Sequence[int]) -> Any:
        """Return an item or, for several indices, their batch."""
        indices: Any = range(len(self))[index] if isinstance(index, slice) else index
        return self._read(indices) if np.ndim(indices) else self.__getitems__([indices])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        items = _Items(batch=self._read(indices), n_items=len(indices))
        return items if hasattr(items.batch, "of_items") else items.data  # `torch.stack` takes only a real list.

    def _read(self, indices: Sequence[int]) -> Any:
        rows = np.fromiter(map(operator.index, indices), np.int64)
        if len(outside := rows[(rows < -len(self)) | (rows >= len(self))]):
            raise IndexError(f"There is no item {outside[0]} in a split of {len(self):,}.")
        seeds = torch.empty(len(rows), dtype=torch.int64, device="cpu").random_().numpy().view(np.uint64)
        return self.read(rows % len(self), seeds)


def collated_whole(batch_type: Batch) -> Batch:
    """Have torch's default collate function hand on a batch as it was read, instead of stacking its items anew.

    Items from several reads, as those of a ConcatDataset are, go to the class's `of_items`.
    """

    def collate(items: Sequence[Any], **_: Any) -> Any:
        is_whole = isinstance(items, _Items) and items.is_untouched
        return items.batch if is_whole else batch_type.of_items(items)  # type: ignore[attr-defined]

    default_collate_fn_map[batch_type] = collate
    return batch_type


class _Items(UserList[Any]):
    """A batch's items, made on demand: for 2,048 rows of a click log, all would take longer than reading them."""

    def __init__(self, items: Sequence[Any] | None = None, *, batch: Any = None, n_items: int = 0) -> None:
        self.batch, self._n_items = batch, n_items
        if items is not None:  # As UserList makes slices and copies.
            self.data = list(items)

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return [self._item(row) for row in range(self._n_items)]

    @property
    def is_untouched(self) -> bool:
        return "data" not in vars(self)

    def __len__(self) -> int:
        return self._n_items if self.is_untouched else len(self.data)

    def __getitem__(self, key: Any) -> Any:
        return self._item(0) if key == 0 and self.is_untouched else self.data[key]  # Collating looks at the first.

    def _item(self, row: int) -> Any:
        if hasattr(self.batch, "item_at"):
            return self.batch.item_at(row)
        return map_leaves(Tensor, lambda values: values[row], self.batch)


# The base class of tasks.


class BaseTask(nn.Module):
    """A task with one model, one loss and one optimizer.

    A subclass sets `monitor`, and implements `counts`, `forward`, `infer` and `score`. `Task` describes those, and the
    class attributes whose defaults are given here.

    Args:
        model: The model, as built from the config.
        loss: The loss, or None when the task is built for `python -m fastexp.predict`.
    """

    monitor: Monitor
    heads: Sequence[str] = ("output",)
    headline_metrics: Sequence[str] = ()
    couples_rows = False
    eval_batch_size = 256
    loss: nn.Module

    def __init__(self, model: nn.Module, loss: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        if loss is not None:
            self.loss = loss

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return next(self.parameters()).device

    def optimizers(self, make: Callable[[Iterable[nn.Parameter]], Optimizer]) -> list[Optimizer]:
        """Return one optimizer for all parameters. `make(parameters)` builds the configured one."""
        return [make(self.parameters())]

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Read raw input from `source`, and write predictions to `output`. Optional."""
        raise InputError(f"{type(self).__name__} has no `predict` method, so this run cannot predict.")
