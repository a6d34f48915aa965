"""Batches from a token store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastexp.datasets.base import BaseSplit, collated_whole
from fastexp.datasets.translation.vocabulary import PAD
from fastexp.storage.reader import RowReader
from fastexp.storage.store import Store


@collated_whole
class TranslationBatch(NamedTuple):
    sources: Tensor  # (B, S) int64, padded
    source_lengths: Tensor  # (B,)
    targets: Tensor  # (B, N) int64, padded
    target_lengths: Tensor  # (B,)
    seeds: Tensor  # (B,) int64, for masks
    references: list[str]  # the raw target text; empty in training

    def item_at(self, row: int) -> "TranslationBatch":
        """Return one pair, without padding."""
        sources, n_source, targets, n_target, seed = (values[row] for values in self[:5])
        references = self.references[row : row + 1]
        return TranslationBatch(sources[:n_source], n_source, targets[:n_target], n_target, seed, references)

    @classmethod
    def of_items(cls, items: Sequence["TranslationBatch"]) -> "TranslationBatch":
        *columns, references = map(list, zip(*items, strict=True))
        tensors = [pad_sequence(column, True, PAD) if column[0].ndim else torch.stack(column) for column in columns]
        return cls._make([*tensors, [text for texts in references for text in texts]])


class TranslationSplit(BaseSplit):
    """Keeps 16 bytes per sentence pair in memory, and reads the tokens from disk."""

    def __init__(self, store: Store, split: str, limit: int | None = None) -> None:
        self.lengths: NDArray[np.int32] = store[f"{split}/lengths"].read()[:limit]
        """(pairs, 2): the number of tokens in each source and target."""
        self._pairs = _Ragged(store[f"{split}/tokens"], self.lengths.sum(1))
        self._references, self.blocks = None, store.blocks
        if f"{split}/references" in store:
            self._references = _Ragged(store[f"{split}/references"], store[f"{split}/reference_lengths"].read())

    def __len__(self) -> int:
        return len(self.lengths)

    def places(self, indices: NDArray[np.int64]) -> Any:
        return [place for array in (self._pairs, self._references) if array for place in array.places(indices)]

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> TranslationBatch:
        source_lengths, target_lengths = self.lengths[indices].T.astype(np.int64, order="C")
        real = [np.arange(lengths.max()) < lengths[:, None] for lengths in (source_lengths, target_lengths)]
        both = np.full((len(indices), real[0].shape[1] + real[1].shape[1]), PAD, np.int64)
        both[np.hstack(real)] = self._pairs.read(indices)
        sources, targets = (side.copy() for side in np.hsplit(both, [real[0].shape[1]]))
        texts = self._references
        references = [texts.read(index).tobytes().decode() for index in indices[:, None]] if texts else []
        tensors = map(torch.from_numpy, (sources, source_lengths, targets, target_lengths, seeds.astype(np.int64)))
        return TranslationBatch._make([*tensors, references])


class _Ragged:
    """Items of different sizes, stored end to end."""

    def __init__(self, values: RowReader, sizes: NDArray[np.integer]) -> None:
        self._values = values
        self._offsets = np.concatenate([[0], sizes.cumsum(dtype=np.int64)])

    def read(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        return self._values.read_ranges(self._offsets[indices], self._offsets[indices + 1])

    def places(self, indices: NDArray[np.int64]) -> Any:
        return self._values.places(self._offsets[indices], self._offsets[indices + 1])
