"""Batches of P labels with K items each, for metric learning and for rare classes."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.protocols import Side
from fastexp.samplers.balanced.in_numpy import OptimizedDealer
from fastexp.samplers.balanced.reference import ReferenceDealer
from fastexp.samplers.base import EpochSampler
from fastexp.support.errors import ArgumentError, check_choice, check_counts, listing
from fastexp.support.labels import label_array
from fastexp.support.terminal import log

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
