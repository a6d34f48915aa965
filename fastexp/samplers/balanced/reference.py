"""Balanced batches from a list of items for each label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
