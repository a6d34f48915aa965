"""Batches from a Criteo store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.datasets.base import BaseSplit, collated_whole
from fastexp.datasets.click_logs.settings import PADDING, Rows
from fastexp.datasets.splits import rows_of
from fastexp.storage.reader import BlockCache
from fastexp.storage.store import Store

CACHED_BLOCKS = 64  # 41 MB of Criteo's rows: two windows of `block_shuffle`, since a batch can span both.


@collated_whole
class CriteoBatch(NamedTuple):
    labels: Tensor  # (B,) float32
    dense: Tensor  # (B, n_dense) float32
    ids: Tensor  # (B, n_ids) int64, or with multi-hot columns (B, slots), where -1 is no id

    @classmethod
    def of(cls, rows: Rows, *, has_bags: bool = False) -> "CriteoBatch":
        ids = rows.ids.astype(np.int64)
        if has_bags:
            ids[rows.ids == PADDING] = -1
        return cls(*map(torch.from_numpy, (rows.labels.astype(np.float32), rows.dense, ids)))

    @classmethod
    def of_items(cls, items: Sequence["CriteoBatch"]) -> "CriteoBatch":
        return cls(*map(torch.stack, zip(*items, strict=True)))


class CriteoSplit(BaseSplit):
    """Reads batches through a block cache, without holding anything in memory for each row."""

    block_size = 4096

    def __init__(self, store: Store, split: str, limit: int | None = None) -> None:
        self._rows = rows_of(split, store.manifest["info"]["sizes"])[:limit]
        self._labels, self._has_bags = store["labels"], "bag_sizes" in store.manifest["info"]
        arrays = [store[name] for name in Rows._fields]
        self._cache = BlockCache(arrays, self._rows.start, self._rows.stop, self.block_size, CACHED_BLOCKS)
        self.blocks, self.places = store.blocks, self._cache.places

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def labels(self) -> NDArray[np.int8]:
        return self._labels.read(self._rows.start, self._rows.stop)

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> CriteoBatch:
        return CriteoBatch.of(Rows(*self._cache.take(indices)), has_bags=self._has_bags)
