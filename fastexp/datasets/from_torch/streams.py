"""Reading an IterableDataset: pass by pass for training, and by position for everything else."""

import copy
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import islice
from typing import Any

from torch.utils.data._utils import worker as torch_worker
from xxhash import xxh3_64_intdigest

from fastexp.datasets.from_torch.items import Items, content_digest, seed_all
from fastexp.support.errors import InputError, describe_fault
from fastexp.support.terminal import progress

MOST_COUNTED, PROBED_ITEMS = 5_000_000, 8


class Pass(Iterator[Any]):
    """One epoch of a stream, or of one of its lanes. The global generators are seeded before each item."""

    def __init__(self, key: str, source: Any, seed: int = 0, epoch: int = 0, lane: int = 0, n_lanes: int = 1) -> None:
        # A dataset that can tell its place keeps it in itself, so each pass needs its own.
        self._has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self._key, self._source = key, copy.deepcopy(source) if self._has_state else source
        self._again = partial(Pass, key, source, seed, epoch, lane, n_lanes)
        self._start, self.noise_lane, self.n_read = (seed, epoch), lane, 0
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)
        # A dataset splits itself by `get_worker_info`. It sees the lanes of all ranks as the workers of one loader.
        info = {"id": lane, "num_workers": n_lanes, "seed": self._seed(0, 0) >> 33, "dataset": self._source}
        self._worker = torch_worker.WorkerInfo(**info) if n_lanes > 1 else None
        self._items: Iterator[Any] | None = None

    def __next__(self) -> Any:
        # All lanes start alike, so that they agree on an order that they draw before they split it.
        seed_all(self._seed(self.noise_lane if self.n_read else 0, self.n_read))
        real, torch_worker._worker_info = torch_worker._worker_info, self._worker
        try:
            if self._items is None:
                self._items = iter(self._source)
            item = next(self._items)
        except (StopIteration, InputError):
            raise
        except Exception as error:
            raise InputError(f"After {self.n_read:,} items, {self._key} raised {describe_fault(error)}") from error
        finally:
            torch_worker._worker_info = real
        self.n_read += 1
        return item

    def _seed(self, lane: int, position: int) -> int:
        return xxh3_64_intdigest(struct.pack("<4Q", *self._start, lane, position))

    def state_dict(self) -> dict[str, Any]:
        is_known = self._has_state and self.n_read
        return {"n_read": self.n_read, "source": copy.deepcopy(self._source.state_dict()) if is_known else None}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go to that place. A dataset that cannot do so itself is read up to it."""
        if saved["source"] is not None and self._has_whole_state():
            self._jump(saved)
        else:
            for _ in islice(self, saved["n_read"]):
                pass

    def _jump(self, saved: Mapping[str, Any]) -> None:
        self._source.load_state_dict(saved["source"])
        self.n_read = saved["n_read"]

    def _has_whole_state(self) -> bool:
        """Try its state near the start. Hugging Face's, for one, leaves out the shuffle buffer."""
        first, second = self._again(), self._again()
        next(first)
        try:
            second._jump(first.state_dict())
            found = list(islice(second, PROBED_ITEMS))
        except InputError:
            return False
        return content_digest(found) == content_digest(list(islice(first, PROBED_ITEMS)))


class Cursor:
    """A stream's first epoch as a map-style Dataset. It is quick only while the indices rise."""

    def __init__(self, key: str, source: Any) -> None:
        self._key, self._source = key, source
        self._pass: Pass | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        # Its own `__len__` is often an estimate.
        items = Pass(self._key, self._source)
        with progress(f"Counting {self._key}", None) as advance:
            for _ in islice(items, MOST_COUNTED + 1):
                advance(1, "")
        if items.n_read > MOST_COUNTED:
            advice = "Set trainer.max_steps" if self._key == "dataset.train" else "Take a part of it"
            raise InputError(f"{self._key} is a stream of over {MOST_COUNTED:,} items, too many to count. {advice}.")
        return items.n_read

    def __getitem__(self, index: int) -> Any:
        if self._pass is None or index < self._pass.n_read:
            self._pass = Pass(self._key, self._source)
        for item in islice(self._pass, index - self._pass.n_read, None):
            return item
        raise InputError(f"{self._key} ends before its item {index:,}.")


class StreamItems(Items):
    """A split that is an IterableDataset. It is a `protocols.Stream`."""

    def __init__(self, key: str, stream: Any, collate: Callable[[list[Any]], Any] | None, **options: Any) -> None:
        self._stream = stream
        super().__init__(key, Cursor(key, stream), collate, **options)

    def is_empty(self) -> bool:
        return not self.first_items(1)

    def fetch(self, indices: list[int], seeds: list[int]) -> list[Any]:
        return [self.source[index] for index in indices]

    def first_items(self, n_items: int, lane: int = 0, n_lanes: int = 1) -> list[Any]:
        items = self.open_pass(0, 0, lane, n_lanes)
        items.noise_lane = 0  # So that two lanes differ only if the dataset makes them.
        return list(islice(items, n_items))

    def open_pass(self, seed: int, epoch: int, lane: int, n_lanes: int) -> Pass:
        return Pass(self.key, self._stream, seed, epoch, lane, n_lanes)

    def splits_itself(self, n_lanes: int) -> bool:
        """Return whether the first and the last of so many lanes both have items, and neither has all."""
        whole, first, last = (
            self.first_items(PROBED_ITEMS, *x) for x in [(0, 1), (0, n_lanes), (n_lanes - 1, n_lanes)]
        )
        return bool(first and last) and self.digest(last) not in (self.digest(whole), self.digest(first))

    def digest(self, data: Any) -> str:
        return content_digest(data)
