"""Batches of C categories with P labels each and K items of each label, as OML's CategoryBalanceSampler draws them."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.protocols import Side
from fastexp.samplers.balanced import BLOCK_ITEMS, OptimizedDealer, ReferenceDealer
from fastexp.samplers.base import EpochSampler
from fastexp.support.errors import ArgumentError, check_choice, check_counts
from fastexp.support.labels import label_array

MANY_CATEGORIES = 256


class CategoryBalancedSampler(EpochSampler):
    """Yields batches of C categories × P classes × K items, in that order, so that negatives are of a like kind.

    Batches are independent of each other. A class with fewer than K items contributes all of them, and then repeats.

    Args:
        labels: (N,) each item's class as an integer, float or string, in a list, an array or a tensor.
        categories: Each class's category, as a mapping from its label; or (N,) each item's.
        n_categories, n_labels, n_instances: C, P and K.
        resample_labels: Whether a category with fewer than P classes repeats some, instead of raising an error.
        weight_categories: Whether a batch's categories are drawn in proportion to their classes, or uniformly.
        n_batches: The number of batches in an epoch. None is the number of classes over P, rounded up, as in OML.
        seed: The random seed. Together with the epoch, it determines the batches.
        impl: "reference" (plain Python) or "optimized" (NumPy). Both give identical batches.
    """

    def __init__(
        self,
        labels: Any,
        categories: Any,
        n_categories: int,
        n_labels: int,
        n_instances: int,
        *,
        resample_labels: bool = False,
        weight_categories: bool = True,
        n_batches: int | None = None,
        seed: int = 0,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(seed)
        check_choice("impl", impl, get_args(Side))
        check_counts(n_categories=n_categories, n_labels=n_labels, n_instances=n_instances, n_batches=n_batches)
        labels = labels if hasattr(labels, "__array__") else list(labels)
        if not len(values := label_array(labels)):
            raise ArgumentError("labels is empty.")
        dealer = ReferenceDealer if impl == "reference" else OptimizedDealer
        self.backend_used = "python" if impl == "reference" else "numpy"
        self._of_classes = dealer(values)
        firsts = [self._of_classes.first_item(label) for label in range(len(self._of_classes.sizes))]
        self._of_categories = dealer(_category_of_each_class(labels, values, categories, firsts))

        sizes = np.asarray(self._of_categories.sizes)
        if n_categories > len(sizes):
            raise ArgumentError(f"n_categories is {n_categories}, but there are only {len(sizes):,}.")
        if n_labels > sizes.min() and not resample_labels:
            raise ArgumentError(
                f"n_labels is {n_labels}, but {(sizes < n_labels).sum():,} of the categories have fewer classes, down "
                f"to {sizes.min():,}. Lower it, or set resample_labels."
            )
        self.n_categories, self.n_labels, self.n_instances = n_categories, n_labels, n_instances
        self._weights = sizes if weight_categories else np.ones(len(sizes))
        self._n_batches = int(n_batches or -(-len(firsts) // n_labels))

    def __len__(self) -> int:
        return self._n_batches

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        for_categories, for_labels, for_items = generator.spawn(3)
        # Among many categories, of which none is dominant, a repeat is rare. Redrawing then beats a race of them all.
        heaviest = np.sort(self._weights)[-self.n_categories :].sum()
        redraws = len(self._weights) > MANY_CATEGORIES and 2 * heaviest < self._weights.sum()
        n_raced = 1 if redraws else len(self._weights)
        step = max(BLOCK_ITEMS // max(n_raced, self.n_categories * self.n_labels * self.n_instances), 1)
        for start in range(0, self._n_batches, step):
            categories = (self._redraw if redraws else self._race)(min(step, self._n_batches - start), for_categories)
            classes = np.array(list(self._of_categories.deal_at_random([categories], self.n_labels, for_labels)))
            yield from self._of_classes.deal_at_random([classes], self.n_instances, for_items)

    def _race(self, n_batches: int, generator: np.random.Generator) -> NDArray[np.intp]:
        """Draw each batch's categories by weight, without replacement: the first to finish in exponential times."""
        times = generator.exponential(size=(n_batches, len(self._weights)))
        return (times / self._weights).argsort(1)[:, : self.n_categories]

    def _redraw(self, n_batches: int, generator: np.random.Generator) -> NDArray[np.intp]:
        """Draw the same distribution one category after another, and again where one repeats."""
        drawn, ends = np.empty((n_batches, self.n_categories), np.intp), self._weights.cumsum()
        for place in range(self.n_categories):
            rows = np.arange(n_batches)
            while len(rows):
                drawn[rows, place] = ends.searchsorted(generator.random(len(rows)) * ends[-1], "right")
                rows = rows[(drawn[rows, :place] == drawn[rows, place, None]).any(1)]
        return drawn


def _category_of_each_class(labels: Any, values: NDArray[Any], categories: Any, firsts: list[int]) -> NDArray[Any]:
    # `values` are the `labels` as numbers, and `firsts` has an item of each class, in the order of those.
    names = labels if isinstance(labels, list) else np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if isinstance(categories, Mapping):
        classes = [names[k].item() if hasattr(names[k], "item") else names[k] for k in firsts]
        for label in classes:
            if label not in categories:
                raise ArgumentError(f"categories has no entry for the label {label!r}.")
        return label_array([categories[label] for label in classes], "categories")
    if len(of_items := label_array(categories, "categories")) != len(values):
        raise ArgumentError(f"categories must map labels, or have {len(values):,} values; not {len(of_items):,}.")
    if (strays := of_items != of_items[firsts][np.searchsorted(values[firsts], values)]).any():
        raise ArgumentError(f"categories differ between the items of the label {names[strays.argmax()]}.")
    return of_items[firsts]
