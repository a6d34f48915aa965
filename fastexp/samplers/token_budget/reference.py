"""Token-budget batching one item at a time, by the rules of fairseq's `batch_by_size`."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastexp.samplers.token_budget.limits import Limits


class ReferenceBatcher:
    def __init__(self, lengths: NDArray[np.integer], limits: Limits) -> None:
        self.lengths: list[list[int]] = lengths.tolist()
        self.limits = limits
        self.n_batches = len(self._pack(list(range(len(lengths)))))

    def __len__(self) -> int:
        return self.n_batches

    def batches(self, item_order: NDArray[np.int64], batch_order: NDArray[np.int64]) -> Iterator[list[int]]:
        batches = self._pack(item_order.tolist())
        return (batches[k] for k in batch_order)

    def _pack(self, items: list[int]) -> list[list[int]]:
        max_tokens, max_sentences, multiple = self.limits
        batches: list[list[int]] = []
        batch: list[int] = []
        longest = 0
        for item in sorted(items, key=self.lengths.__getitem__):
            size = max(self.lengths[item])
            while len(batch) == max_sentences or (len(batch) + 1) * max(longest, size) > max_tokens:
                keep = len(batch) - len(batch) % multiple if len(batch) >= multiple else len(batch)
                batches.append(batch[:keep])
                batch = batch[keep:]
                longest = max((max(self.lengths[other]) for other in batch), default=0)
            batch.append(item)
            longest = max(longest, size)
        return [*batches, batch]
