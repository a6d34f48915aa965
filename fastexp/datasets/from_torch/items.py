"""Reading batches from a map-style Dataset, with each item's augmentation seeded by its place in the run."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset, default_collate
from xxhash import xxh3_128

from fastexp.datasets.from_torch.calls import TARGET_KEYS, describe
from fastexp.parity.values import as_bytes
from fastexp.support.errors import InputError, describe_fault
from fastexp.support.terminal import progress

FORMS = "(input, target), a dict of the model's keyword arguments, or an object with a method `to`"
FIXED_SEED = 0x9E3779B97F4A7C15


class Batch(NamedTuple):
    data: Any
    """As the collate function has made it."""
    n_rows: int


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    state: Callable[[], object]


def _numpy_state() -> object:
    _, words, *place = np.random.get_state()
    return words[0], place


# torch and NumPy would draw the same numbers from the same 32 bits.
GENERATORS = {
    "torch": GlobalGenerator(torch.default_generator.manual_seed, lambda: torch.get_rng_state().numpy().tobytes()),
    "numpy": GlobalGenerator(lambda seed: np.random.seed(seed >> 32), _numpy_state),
    "python": GlobalGenerator(random.seed, random.getstate),
}


def seed_all(seed: int) -> None:
    for generator in GENERATORS.values():
        generator.seed(seed)


def seeds_of(indices: ArrayLike) -> NDArray[np.uint64]:
    return (np.asarray(indices).astype(np.uint64) + 1) * np.uint64(FIXED_SEED)


class Items(Dataset[Any]):
    """A split. `key` names it in messages, and `facts` has the `labels` and others that the config gives."""

    def __init__(
        self,
        key: str,
        source: Any,
        collate: Callable[[list[Any]], Any] | None = None,
        facts: Mapping[str, Any] | None = None,
        *,
        has_targets: bool = True,
        trains: bool = True,
    ) -> None:
        if not all(hasattr(type(source), m) for m in ("__len__", "__getitem__")):
            raise InputError(
                f"{key} is {describe(source)}, which cannot be indexed. It must be a map-style Dataset, "
                "with __len__ and __getitem__, or a torch IterableDataset."
            )
        self.key, self.source = key, source
        self._collate, self._facts, self._has_targets = collate, facts or {}, has_targets
        self._trains = trains
        self._used: set[str] = set()
        if self.is_empty():
            raise InputError(f"{key} is empty.")

    def is_empty(self) -> bool:
        return not len(self.source)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.source[index]

    def __getitems__(self, indices: list[int]) -> Sequence[Any]:
        together = getattr(self.source, "__getitems__", None)
        items: Sequence[Any] = together(indices) if together else [self.source[index] for index in indices]
        return items

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> Batch:
        if not self._trains:  # So that the metrics do not depend on the size of the batches.
            seeds = seeds_of(indices)
        return self.collate(self.fetch(indices.tolist(), seeds.tolist()), indices.tolist(), int(seeds[0]))

    def collate(self, items: list[Any], indices: Sequence[int], seed: int) -> Batch:
        if self._collate:
            seed_all(seed ^ (2**64 - 1))
            data = self._collate(items)
        else:
            data = self._stack(indices, items)
        if self._has_targets and not _can_hold_target(data):
            item = f"{self.key}[{indices[0]}] is {describe(items[0])}"
            if self._collate:
                raise InputError(f"dataset.collate_fn returned {describe(data)}, but a batch must be {FORMS}. {item}.")
            raise InputError(f"{item}, but an item must be {FORMS}. Several inputs go in a tuple: ((a, b), target).")
        return Batch(data, len(items))

    def fetch(self, indices: list[int], seeds: list[int]) -> list[Any]:
        """Read the items as if all global generators were seeded before each item.

        That would take longer than reading a small item. So only those are seeded that the Dataset has been seen to
        use, and when it draws from another one, the items are read again.
        """
        while True:
            unused = {name: generator.state() for name, generator in GENERATORS.items() if name not in self._used}
            items = self._get(indices, seeds)
            if not (drawn := {name for name, state in unused.items() if GENERATORS[name].state() != state}):
                return items
            self._used |= drawn

    def _get(self, indices: list[int], seeds: list[int]) -> list[Any]:
        source, seeders = self.source, [GENERATORS[name].seed for name in self._used]
        is_batched = getattr(source, "__getitems__", None) is not None
        if is_batched and not seeders:
            return self._get_together(indices)
        items = []
        for index, seed in zip(indices, seeds, strict=True):
            for seeder in seeders:
                seeder(seed)
            try:
                items.append(self._get_together([index])[0] if is_batched else source[index])
            except Exception as error:
                raise _explained(f"{self.key}[{index}]", error) from error
        return items

    def _get_together(self, indices: list[int]) -> list[Any]:
        try:
            items = self.source.__getitems__(indices)
        except Exception as error:
            raise _explained(f"{self.key}.__getitems__({describe(indices)})", error) from error
        if not isinstance(items, Sequence) or isinstance(items, tuple) or len(items) != len(indices):
            raise InputError(
                f"{self.key}.__getitems__ must return a list of {len(indices)} items, not {describe(items)}."
            )
        return list(items)

    def _stack(self, indices: Sequence[int], items: list[Any]) -> Any:
        try:
            data = default_collate(items)
        except (TypeError, RuntimeError, KeyError, ValueError, AttributeError) as error:
            layouts = [describe(item, values=False) for item in items]
            rows = [0, *[row for row, layout in enumerate(layouts) if layout != layouts[0]][:1]]
            shown = " and ".join(f"{self.key}[{indices[row]}] is {describe(items[row])}" for row in rows)
            raise InputError(
                f"The items cannot be stacked into a batch: {shown}. "
                "Return tensors or numbers of equal shapes, or set dataset.collate_fn."
            ) from error
        for field in items[0].values() if isinstance(items[0], Mapping) else ():
            if isinstance(field, list) and field and isinstance(field[0], int | float):  # torch would transpose it.
                raise InputError(
                    f"{self.key}[{indices[0]}] is {describe(items[0])}, and lists do not stack into a tensor. "
                    "Return tensors, or set dataset.collate_fn."
                )
        return data

    @cached_property
    def labels(self) -> Any:
        return self._fact("labels", ("labels", "targets"), _label)

    @cached_property
    def categories(self) -> Any:
        return self._fact("categories", ("categories",), lambda item: item["category"])

    @cached_property
    def lengths(self) -> Any:
        return self._fact("lengths", ("lengths",), _length)

    def _fact(self, name: str, attributes: Sequence[str], of_item: Callable[[Any], Any]) -> Any:
        """Return a fact of each item from the config, else from the Dataset's usual attribute, else by reading."""
        if (given := self._facts.get(name)) is None:
            known = (getattr(self.source, attribute, None) for attribute in attributes)
            whole = next((values for values in known if self._has_one_each(values)), None)
            return list(self._scan(name, of_item)) if whole is None else whole
        values = getattr(self.source, given, None) if isinstance(given, str) else given
        if not self._has_one_each(values):
            raise InputError(
                f"dataset.{name} must be {len(self):,} values, or name an attribute of {self.key} that has as many. "
                f"It is {describe(given)}."
            )
        return values

    def _has_one_each(self, values: Any) -> bool:
        return hasattr(values, "__len__") and not isinstance(values, Mapping | str) and len(values) == len(self)

    def _scan(self, name: str, of_item: Callable[[Any], Any]) -> Iterable[Any]:
        with progress(f"Reading the {name}", len(self)) as advance:
            for index in range(len(self)):
                (item,) = self.fetch([index], [FIXED_SEED])
                try:
                    yield of_item(item)
                except (TypeError, LookupError, ValueError, RuntimeError, StopIteration) as error:
                    raise InputError(
                        f"The sampler needs {name}, and {self.key}[{index}] shows none: it is {describe(item)}. "
                        f"Set dataset.{name}."
                    ) from error
                advance(1, "")


def _can_hold_target(batch: Any) -> bool:
    if isinstance(batch, tuple | list):
        return len(batch) == 2
    return isinstance(batch, Mapping) or (hasattr(batch, "to") and not isinstance(batch, torch.Tensor))


def _explained(call: str, error: Exception) -> InputError:
    return InputError(str(error) if isinstance(error, InputError) else f"{call} raised {describe_fault(error)}")


def _label(item: Any) -> Any:
    target = item[next(key for key in TARGET_KEYS if key in item)] if isinstance(item, Mapping) else item[1]
    return target if isinstance(target, str) else np.asarray(target).item()


def _length(item: Any) -> int:
    """Return the length of the input, or of a dict's longest sequence."""
    inputs = item[0] if isinstance(item, tuple) else item
    if isinstance(inputs, Mapping):
        return max(len(value) for value in inputs.values() if np.ndim(value))
    return len(inputs)


# The content of items, for digests.


def content_digest(value: Any) -> str:
    digest = xxh3_128()
    for piece in content(value):
        digest.update(piece)
    return digest.hexdigest()


def pickled(value: Any) -> Iterator[bytes | memoryview]:
    """Yield the content of an object of any other class: its attributes, or else its pickle."""
    if hasattr(value, "__dict__") and not isinstance(value, type | Enum):
        yield from content(vars(value), pickled)
    else:
        yield pickle.dumps(value)


def content(
    value: Any, other: Callable[[Any], Iterable[bytes | memoryview]] = lambda _: ()
) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        yield as_bytes(value.detach().to_dense())
    elif isinstance(value, str | bytes | int | float | Path) or (type(value) is list and {*map(type, value)} == {int}):
        yield ascii(value).encode()
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from content(part, other)
    elif hasattr(value, "__array_interface__"):  # Also an image of Pillow's.
        array = np.asarray(value)
        yield from content(array.tolist(), other) if array.dtype.hasobject else [array.tobytes()]
    else:
        yield from other(value)
