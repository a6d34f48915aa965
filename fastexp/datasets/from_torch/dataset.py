"""The dataset that wraps a user's own torch Datasets."""

import pickle
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from xxhash import xxh3_128

from fastexp.datasets.from_torch.calls import describe, read_inputs
from fastexp.datasets.from_torch.items import FIXED_SEED, Items, content, pickled, seed_all, seeds_of
from fastexp.datasets.from_torch.streams import StreamItems
from fastexp.parity import Tolerance
from fastexp.protocols import Prepared
from fastexp.support.errors import InputError

SAMPLED_ITEMS, SAMPLED_BYTES, REREAD_ITEMS = 2048, 1 << 24, 8
ITEMS_AT_ONCE, STREAM_ITEMS = 16, 64
PRIME = 2_654_435_761
"""Its multiples visit all items of a split, spread over the whole of it."""


class TorchDataset:
    """Trains on any torch Datasets, iterable too, whose items are (input, target) or dicts. It is `dataset=torch`.

    Args:
        train, val, test: Each a Dataset, or a function without arguments that makes one. `test` is optional. Each is
            made with the global generators freshly seeded, so that the same `random_split` gives the same parts.
        collate_fn: Turns a list of items into a batch. None is torch's `default_collate`.
        labels, lengths: For the balanced and the token-budget sampler: a value for each training item, or the name of
            the Dataset's attribute that has them. None takes `labels`, `targets` or `lengths`, or reads every item.
        categories: Likewise, for the category-balanced sampler. None takes the attribute `categories`.
    """

    split_facts = ("labels", "categories", "lengths")
    lazy_arguments = ("train", "val", "test")
    has_store = False
    tolerance = Tolerance()

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        collate_fn: Any = None,
        labels: Any = None,
        lengths: Any = None,
        categories: Any = None,
    ) -> None:
        given = {"train": train, "val": val, "test": test}
        for split, source in given.items():
            if (source is None and split != "test") or isinstance(source, str | Mapping):
                raise InputError(
                    f"dataset.{split} must name a Dataset, as in `{split}: {{_target_: my_data.Images}}`, "
                    f"but it is {describe(source)}."
                )
        if collate_fn is not None and not callable(collate_fn):
            raise InputError(
                "dataset.collate_fn must name a function, as in `collate_fn: {_target_: my_data.collate}`, "
                f"but it is {describe(collate_fn)}."
            )
        self._sources = {split: source for split, source in given.items() if source is not None}
        self._collate: Callable[[list[Any]], Any] | None = collate_fn
        self._facts = {"labels": labels, "lengths": lengths, "categories": categories}
        self._splits: dict[str, Items] = {}
        self.info: dict[str, Any] = {}

    def is_prepared(self) -> bool:
        """Return true, since there is no store to build."""
        return True

    def prepare(self) -> Prepared:
        """Describe the data. Its fingerprint covers each split's length, and up to 2,048 items or 16 MiB of it."""
        return self._prepared

    def digest_items(self, limit_s: float) -> str | None:
        """Return a digest of every item, each under a fixed seed. Return None if that would take over `limit_s`."""
        splits, digest, began = list(map(self.open, self._sources)), xxh3_128(), time.monotonic()
        if any(isinstance(items, StreamItems) for items in splits):
            return None
        n_read, n_items = 0, sum(map(len, splits))
        for items in splits:
            for start in range(0, len(items), ITEMS_AT_ONCE):
                indices = list(range(start, min(start + ITEMS_AT_ONCE, len(items))))
                try:
                    for piece in content(items.fetch(indices, seeds_of(indices).tolist()), pickled):
                        digest.update(piece)
                except (pickle.PicklingError, TypeError, RecursionError):
                    return None
                n_read, spent_s = n_read + len(indices), time.monotonic() - began
                if spent_s > limit_s / 10 and spent_s / n_read * n_items > limit_s:
                    return None
        return digest.hexdigest()

    def open(self, split: str) -> Items:
        """Return the split "train", "val" or "test"."""
        if split not in self._splits:
            options = {"facts": self._facts, "trains": split == "train"}
            self._splits[split] = self._items(f"dataset.{split}", self._sources[split], **options)
        return self._splits[split]

    def open_input(self, source: Any) -> Items:
        """Return the items to predict for: a Dataset's, or the rows of an array file, which skip `collate_fn`."""
        if isinstance(source, Path):
            return Items(source.name, read_inputs(source), has_targets=False)
        return self._items("INPUT", source, has_targets=False)

    def _items(self, key: str, source: Any, **options: Any) -> Items:
        made = _made(source)
        return (StreamItems if isinstance(made, IterableDataset) else Items)(key, made, self._collate, **options)

    @cached_property
    def _prepared(self) -> Prepared:
        digest, notes = xxh3_128(), []
        for items in map(self.open, self._sources):
            if isinstance(items, StreamItems):
                digest.update(_stream_digest(items))
                continue
            digest.update(f"{items.key} {len(items)}".encode())
            if _sample_digest(items, REREAD_ITEMS) == _sample_digest(items, REREAD_ITEMS):
                digest.update(_sample_digest(items, SAMPLED_ITEMS))
            else:
                notes.append(
                    f"{items.key} gives other items each time, whatever the seed, so runs cannot be repeated. "
                    "Draw from the global generators of torch, numpy.random or random, and not from one of its own."
                )
        has_length = {
            split: split != "train" or not isinstance(self.open(split), StreamItems) for split in self._sources
        }
        sizes = {split: len(self.open(split)) for split in self._sources if has_length[split]}
        return Prepared(digest.hexdigest(), sizes, notes=notes)


def _made(source: Any) -> Any:
    if not callable(source) or hasattr(type(source), "__getitem__") or isinstance(source, IterableDataset):
        return source
    seed_all(FIXED_SEED)
    return source()


def _stream_digest(items: StreamItems) -> bytes:
    """Return a digest of the first items. Every reader, and a resumed run, must find the same."""
    first = items.digest(items.first_items(STREAM_ITEMS))
    if items.digest(items.first_items(STREAM_ITEMS)) != first:
        raise InputError(
            f"{items.key} gives other items each time that it is iterated, so they could be lost or repeated. Have "
            "__iter__ start from the beginning, and shuffle by the global generators, or by the number that "
            "set_epoch gets."
        )
    return f"{items.key} {first}".encode()


def _sample_digest(items: Items, n_items: int) -> bytes:
    digest, n_bytes = xxh3_128(), 0
    for k in range(min(n_items, len(items))):
        for piece in content(items.fetch([k * PRIME % len(items)], seeds_of([k]).tolist())):
            digest.update(piece)
            n_bytes += len(piece)
        if n_bytes > SAMPLED_BYTES:
            break
    return digest.digest()
