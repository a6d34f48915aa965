"""Batches of P labels with K items each, for metric learning and for rare classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.protocols import Side
from fastexp.samplers.base import EpochSampler
from fastexp.support.errors import ArgumentError, check_choice, check_counts, listing
from fastexp.support.labels import label_array
from fastexp.support.terminal import log

# Balanced batches from a list of items for each label.

Rounds = Iterable[NDArray[np.int64]]


class ReferenceDealer:
    """Classes are numbered in the order of their labels."""

    def __init__(self, labels: NDArray[Any]) -> None:
        by_label = defaultdict(list)
        for item, label in enumerate(labels.tolist()):
            by_label[label].append(item)
        self._classes = [by_label[label] for label in sorted(by_label)]
        self.sizes = [len(items) for items in self._classes]

    def first_item(self, label: int) -> int:
        return self._classes[label][0]

    def deal_at_random(self, rounds: Rounds, k: int, generator: np.random.Generator) -> Iterator[list[int]]:
        for labels in chain.from_iterable(rounds):
            yield [item for label in labels for item in _choose(self._classes[label], generator.random(k).tolist())]

    def deal_in_turn(self, rounds: Rounds, k: int, generator: np.random.Generator) -> Iterator[list[int]]:
        """Cycle through each class's items. Reshuffle a class when a batch starts exactly at the end of its cycle."""
        rings: dict[int, list[int]] = {}
        dealt: Counter[int] = Counter()
        for labels in chain.from_iterable(rounds):
            batch = []
            for label in labels.tolist():
                items = self._classes[label]
                if dealt[label] % len(items) == 0:
                    rings[label] = [item for _, item in sorted(zip(generator.random(len(items)), items, strict=True))]
                batch += [rings[label][(dealt[label] + slot) % len(items)] for slot in range(k)]
                dealt[label] += k
            yield batch


def _choose(items: list[int], uniforms: list[float]) -> list[int]:
    """Pick one item per uniform number: distinct ones by Floyd's algorithm, or if too few, all and then repeats."""
    if len(items) < len(uniforms):
        return items + [items[int(uniform * len(items))] for uniform in uniforms[len(items) :]]
    chosen: list[int] = []
    for last, uniform in enumerate(uniforms, len(items) - len(uniforms)):
        item = items[int(uniform * (last + 1))]
        chosen.append(items[last] if item in chosen else item)
    return chosen


# Balanced batches in NumPy, from one array of items grouped by class. They equal the reference's.
# Grouping takes one sort and keeps 4 bytes per item. An epoch takes time linear in its number of batches.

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
            places = self._starts[labels] + _choose_for_many(self.sizes[labels], generator.random((len(labels), k)).T)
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


def _choose_for_many(sizes: Indices, uniforms: NDArray[np.float64]) -> Indices:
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


USUAL_INSTANCES = 8


class BalancedSampler(EpochSampler):
    """Yields batches of P classes with K items each, for metric learning. Each class's items are adjacent in a batch.

    By default an epoch is one pass over the shuffled classes, so it shows each class at most once. A class with at
    least K items contributes K distinct ones. A smaller class contributes all of its items, and then repeats.

    Args:
        labels: (N,) each item's class as an integer, float or string, in a list, an array or a tensor.
        n_labels: P. None is `default_batch_size // K` (K = 8 if unset), between 2 and the number of classes.
        n_instances: K. None is `default_batch_size // P`, and at least 2.
        n_batches: The number of batches in an epoch, which then makes as many passes over the classes as it needs.
        cover_items: If true, each pass includes every class, and a class uses all of its items before repeating one.
            Unless `n_batches` is set, an epoch then lasts until every item of the largest class has been seen.
        default_batch_size: The batch size to aim for when P or K is None.
        seed: The random seed. Together with the epoch, it determines the batches.
        impl: "reference" (plain Python) or "optimized" (NumPy). Both give identical batches.
    """

    def __init__(
        self,
        labels: Any,
        n_labels: int | None = None,
        n_instances: int | None = None,
        *,
        n_batches: int | None = None,
        cover_items: bool = False,
        default_batch_size: int = 128,
        seed: int = 0,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(seed)
        check_choice("impl", impl, get_args(Side))
        check_counts(
            n_labels=n_labels, n_instances=n_instances, n_batches=n_batches, default_batch_size=default_batch_size
        )
        if not len(values := label_array(labels)):
            raise ArgumentError("labels is empty.")
        self._dealer = ReferenceDealer(values) if impl == "reference" else OptimizedDealer(values)
        self.backend_used = "python" if impl == "reference" else "numpy"

        sizes = np.asarray(self._dealer.sizes)
        self._n_classes = len(sizes)
        self.n_labels = int(n_labels or min(max(default_batch_size // (n_instances or USUAL_INSTANCES), 2), len(sizes)))
        self.n_instances = int(n_instances or max(default_batch_size // self.n_labels, 2))
        if self.n_labels > len(sizes):
            raise ArgumentError(f"n_labels is {n_labels}, but there are only {len(sizes):,} distinct labels.")
        self.cover_items = cover_items
        whole_cover = -(-len(sizes) // self.n_labels) * -(-int(sizes.max()) // self.n_instances)
        self._n_batches = int(n_batches or (whole_cover if cover_items else len(sizes) // self.n_labels))

        self.lone_items = [self._dealer.first_item(label) for label in np.flatnonzero(sizes == 1).tolist()]
        """The indices of the items that are alone in their class."""
        if self.lone_items and self.n_instances > 1:
            log.warning(
                f"{len(self.lone_items):,} class(es) have one item, which can only be its own positive. "
                f"The items are {listing(list(map(str, self.lone_items)))}."
            )

    def __len__(self) -> int:
        return self._n_batches

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        for_labels, for_items = generator.spawn(2)
        deal = self._dealer.deal_in_turn if self.cover_items else self._dealer.deal_at_random
        return islice(deal(self._rounds(for_labels), self.n_instances, for_items), self._n_batches)

    def _rounds(self, generator: np.random.Generator) -> Iterator[NDArray[np.int64]]:
        """Yield passes over the classes as (batches, P) arrays. No class occurs twice in one array."""
        n_left_over = self._n_classes % self.n_labels
        for _ in count():
            order = generator.permutation(self._n_classes)
            yield order[n_left_over:].reshape(-1, self.n_labels)
            if self.cover_items and n_left_over:
                yield order[None, : self.n_labels]
