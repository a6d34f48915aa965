"""Balanced batches in NumPy, from one array of items grouped by class. They equal the reference's.

Grouping takes one sort and keeps 4 bytes per item. An epoch takes time linear in its number of batches.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
BLOCK_ITEMS = 1 << 16


class OptimizedDealer:
    """Classes are numbered in the order of their labels."""

    def __init__(self, labels: NDArray[Any]) -> None:
        self._items, self._starts = _group(labels)
        self.sizes = np.diff(self._starts, append=len(labels))

    def first_item(self, label: int) -> int:
        return int(self._items[self._starts[label]])

    def deal_at_random(self, rounds: Iterable[Indices], k: int, generator: np.random.Generator) -> Iterator[list[int]]:
        for block in _blocks(rounds, k):
            labels = block.ravel()
            places = self._starts[labels] + _choose(self.sizes[labels], generator.random((len(labels), k)).T)
            yield from self._items[places].T.reshape(len(block), -1).tolist()

    def deal_in_turn(self, rounds: Iterable[Indices], k: int, generator: np.random.Generator) -> Iterator[list[int]]:
        rings, positions = np.empty_like(self._items), np.zeros_like(self.sizes)
        for block in _blocks(rounds, k):
            labels = block.ravel()
            if len(finished := labels[positions[labels] == 0]):
                self._shuffle(finished, rings, generator)
            sizes = self.sizes[labels]
            places = self._starts[labels, None] + (positions[labels, None] + np.arange(k)) % sizes[:, None]
            positions[labels] = (positions[labels] + k) % sizes
            yield from rings[places].reshape(len(block), -1).tolist()

    def _shuffle(self, labels: Indices, rings: NDArray[Any], generator: np.random.Generator) -> None:
        sizes = self.sizes[labels]
        places = np.repeat(self._starts[labels] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
        order = np.lexsort((generator.random(len(places)), np.repeat(np.arange(len(labels)), sizes)))
        rings[places] = self._items[places[order]]


def _blocks(rounds: Iterable[Indices], k: int) -> Iterator[Indices]:
    for batches in rounds:
        step = max(BLOCK_ITEMS // (k * batches.shape[1]), 1)
        yield from (batches[start : start + step] for start in range(0, len(batches), step))


def _choose(sizes: Indices, uniforms: NDArray[np.float64]) -> Indices:
    """Return (K, classes) offsets within each class, by Floyd's sampling algorithm on all classes at once."""
    slots = np.arange(len(uniforms))[:, None]
    is_small = sizes < len(uniforms)
    lasts = sizes - len(uniforms) + slots
    chosen: Indices = (uniforms * np.where(is_small, sizes, lasts + 1)).astype(np.int64, order="C")
    small = np.where(slots < sizes, slots, chosen)
    for slot in range(1, len(chosen)):
        np.copyto(chosen[slot], lasts[slot], where=(chosen[:slot] == chosen[slot]).any(0))
    return np.where(is_small, small, chosen)


def _group(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """Return the items sorted by label, and the offset at which each class starts."""
    lowest, highest = labels.min().item(), labels.max().item()
    if labels.dtype.kind == "f" or highest - lowest >= 2**32 or highest >= 2**63 or len(labels) >= 2**32:
        items = np.argsort(labels, kind="stable")
        return items.astype(np.min_scalar_type(len(labels))), _starts(labels[items])

    # Sorting label and item as one number is several times faster than a stable argsort.
    packed = np.empty(len(labels), "<u8")
    halves = packed.view("<u4").reshape(-1, 2)
    for start in range(0, len(labels), BLOCK_ITEMS):
        block = labels[start : start + BLOCK_ITEMS].astype(np.int64)
        packed[start : start + BLOCK_ITEMS] = (block - lowest) << 32 | np.arange(start, start + len(block))
    packed.sort()
    starts = _starts(halves[:, 1])
    return halves[:, 0].copy(), starts


def _starts(ordered: NDArray[Any]) -> Indices:
    return np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1])
