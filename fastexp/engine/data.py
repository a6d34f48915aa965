"""The way from the sampler to the device: a step's indices, this rank's micro-batches, their data, and its copy."""

import hashlib
import os
import random
import signal
import struct
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import accumulate, count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastexp.engine.device import Device
from fastexp.protocols import Sampler, Split, SplitMembers
from fastexp.support.devices import moved, seed_torch
from fastexp.support.errors import InputError
from fastexp.support.signals import STOP_SIGNALS, exit_with_parent

# All randomness follows from the seed and a position in the run, so nothing depends on what ran before.


class Purpose(IntEnum):
    """Saved runs repeat only while these numbers stay."""

    LOSS_WEIGHTS = 0
    MODEL_WEIGHTS = 1
    SAMPLER = 2
    ROWS = 3
    STEP = 4
    EVALUATION = 5


def row_seeds(seed: int, purpose: Purpose, position: int, n_rows: int) -> NDArray[np.uint64]:
    """Return one seed for each row of a global batch. The first k do not depend on `n_rows`."""
    digest = hashlib.shake_128(_key(seed, purpose, position)).digest(8 * n_rows)
    return np.frombuffer(digest, "<u8").astype(np.uint64)


def seed_generators(seed: int, purpose: Purpose, *position: int) -> None:
    """Seed the global generators, for dropout and for users' parts that have no seed of their own."""
    if position:
        value = xxhash.xxh32_intdigest(_key(seed, purpose, *position))
    else:
        value = int(np.random.SeedSequence(seed, spawn_key=(purpose,)).generate_state(1)[0])
    seed_torch(value)
    np.random.seed(value)
    random.seed(value)


def _key(*numbers: int) -> bytes:
    """To hash at each step, for which a SeedSequence is too slow."""
    return struct.pack(f"<{len(numbers)}Q", *numbers)


FEWEST_ROWS = 2
"""In a micro-batch, as batch normalisation needs. A small batch is cut into fewer micro-batches instead."""


class Position(NamedTuple):
    """How far a run has come: the steps and epochs it has finished, and the batches of the epoch it is in."""

    step: int = 0
    epoch: int = 0
    offset: int = 0


class Streamed(NamedTuple):
    """What comes with a stream's batch, whose indices only count the epoch's items."""

    micro_batches: "list[MicroBatch]"
    bookmark: Callable[[], dict[str, Any]]
    n_lanes: int
    """The readers among which the stream is split, if it is. The items depend on their number."""


class GlobalBatch(NamedTuple):
    """The items that one step trains on, over all ranks. Steps count from 1, and epochs from 0."""

    step: int
    epoch: int
    offset: int
    ends_epoch: bool
    indices: NDArray[np.int64]
    streamed: Streamed | None = None

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(
            self.indices.astype("<i8").tobytes(), self.streamed.n_lanes if self.streamed else 0
        )

    @property
    def position_after(self) -> Position:
        if self.ends_epoch:
            return Position(self.step, self.epoch + 1, 0)
        return Position(self.step, self.epoch, self.offset + 1)


class MicroBatch(NamedTuple):
    """The rows of a global batch that go through the model together."""

    number: int
    rows: range
    data: Any = None
    is_void: bool = False
    """Whether nothing in it counts for the loss."""

    @property
    def stream(self) -> tuple[int, ...]:
        """What sets its random numbers apart from those of the step's other micro-batches."""
        return (self.number,) if self.number else ()


class DeviceBatch(NamedTuple):
    """This rank's micro-batches of a global batch, and the sums of the task's counts over them."""

    whole: GlobalBatch
    micro_batches: list[MicroBatch]
    counts: Mapping[str, float]


def global_batches(
    sampler: Sampler, n_items: int, seed: int, start: Position, first: int | None = None
) -> Iterator[GlobalBatch]:
    """Yield the sampler's batches from `start` on, without end. With `first`, each epoch is so many of the first."""
    step = start.step
    for epoch in count(start.epoch):
        batches = islice(epoch_batches(sampler, n_items, seed, 0 if first else epoch), first)
        upcoming = next(batches, None)
        if upcoming is None:
            raise InputError(f"The sampler gives no batch for the {n_items:,} training items.")
        for offset in count():
            indices, upcoming = upcoming, next(batches, None)
            if (epoch, offset) >= (start.epoch, start.offset):
                step += 1
                yield GlobalBatch(step, epoch, offset, upcoming is None, indices)
            if upcoming is None:
                break


def epoch_batches(sampler: Sampler, n_items: int, seed: int, epoch: int) -> Iterator[NDArray[np.int64]]:
    seed_generators(seed, Purpose.SAMPLER, epoch, 0)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    for offset, batch in enumerate(sampler, 1):
        indices = np.array(batch)
        if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
            raise InputError(f"The sampler must give batches as non-empty lists of integers, but gave {batch!r:.80}.")
        indices = indices.astype(np.int64, copy=False)
        if indices.view(np.uint64).max() >= n_items:  # Unsigned, a negative index is too large.
            outside = indices[(indices < 0) | (indices >= n_items)][0]
            raise InputError(f"The sampler gave the index {outside}, but the items are 0 to {n_items - 1}.")
        yield indices
        seed_generators(seed, Purpose.SAMPLER, epoch, offset)


@dataclass(frozen=True)
class Partition:
    """Cuts a global batch into micro-batches, for several ranks and for gradient accumulation."""

    rank: int = 0
    n_ranks: int = 1
    per_rank: int = 1
    couples_rows: bool = False

    def sizes(self, n_rows: int) -> list[int]:
        """Return the rows of each micro-batch. Micro-batch k goes to rank k modulo the number of ranks."""
        n_parts = min(self.n_ranks * self.per_rank, max(n_rows // FEWEST_ROWS, 1))
        if self.couples_rows and n_parts < self.n_ranks:  # Joining rows takes every rank, or none.
            n_parts = 1
        return [(n_rows + k) // n_parts for k in reversed(range(n_parts))]

    def own(self, n_rows: int) -> list[MicroBatch]:
        bounds = pairwise(accumulate(self.sizes(n_rows), initial=0))
        return [MicroBatch(k, range(*ends)) for k, ends in enumerate(bounds)][self.rank :: self.n_ranks]


def read_batch(split: Split, seed: int, batch: GlobalBatch, part: MicroBatch | None = None) -> Any:
    # A row's seed follows from its place in the global batch, whichever micro-batch it is in.
    part = part or MicroBatch(0, range(len(batch.indices)))
    start, stop = part.rows.start, part.rows.stop
    seed_generators(seed, Purpose.ROWS, batch.step, *part.stream)
    return split.read(batch.indices[start:stop], row_seeds(seed, Purpose.ROWS, batch.step, stop)[start:])


def read_for_evaluation(split: Split, indices: NDArray[np.int64]) -> Any:
    """Read a batch whose randomness is the same in every evaluation of every run, at any number of ranks."""
    seed_generators(0, Purpose.EVALUATION, int(indices[0]))
    return split.read(indices, row_seeds(0, Purpose.EVALUATION, int(indices[0]), len(indices)))


def read_by_index(split: Split, indices: NDArray[np.int64]) -> Any:
    # A row's augmentation follows from its index, so that it is the same in any batch.
    seed_generators(0, Purpose.EVALUATION, int(indices[0]))
    return split.read(indices, np.concatenate([row_seeds(0, Purpose.EVALUATION, int(index), 1) for index in indices]))


@dataclass
class BatchReader(Dataset[Any]):
    """Reads this rank's micro-batches, in the training process or in a DataLoader's workers."""

    split: Split
    seed: int
    partition: Partition

    def __getitem__(self, batch: GlobalBatch) -> tuple[GlobalBatch, list[MicroBatch]] | InputError:
        parts = self.partition.own(len(batch.indices))
        try:
            return batch, [part._replace(data=read_batch(self.split, self.seed, batch, part)) for part in parts]
        except InputError as error:  # If it were raised, the DataLoader would put a traceback into its message.
            return error

    def _own_indices(self, batch: GlobalBatch) -> NDArray[np.int64]:
        return batch.indices[[row for part in self.partition.own(len(batch.indices)) for row in part.rows]]

    def read(self, batches: Iterable[GlobalBatch], workers: int) -> Generator[Any, None, None]:
        """Yield the same items, in the same order, with any number of workers. Those live through all epochs."""
        prefetching = SplitMembers(self.split).prefetching
        if prefetching:
            batches = prefetching(batches, self._own_indices, share=1 / self.partition.n_ranks, lag=2 * workers)
        if not workers:
            yield from map(self.__getitem__, batches)
            return
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=batches,
            num_workers=workers,
            collate_fn=unchanged,
            worker_init_fn=partial(start_worker, os.getpid()),
            generator=torch.Generator(),  # Otherwise it draws from the global one.
        )
        items = iter(loader)
        try:
            yield from items
        finally:
            stop_workers(items)


def stop_workers(loader_iterator: Any) -> None:
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()  # One that is stuck ignores torch's SIGTERM.


def start_worker(parent_pid: int, worker: int) -> None:
    # A signal to the whole process group must not end the workers before the step that they feed is saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent(parent_pid)
    sys.excepthook = _report_unless_hung_up


def _report_unless_hung_up(kind: type[BaseException], *details: Any) -> None:
    # The thread that hands over a batch's memory would print a traceback if the rank is killed meanwhile.
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)


def unchanged(item: Any) -> Any:
    return item


class Feed(Iterator[DeviceBatch]):
    """Brings what a `BatchReader` reads to the device.

    `prefetch` reads the next batch during a step, and for a GPU also pins it and copies it on a stream of its own.
    No thread does this, since reading a batch seeds the global generators. If reading takes all ranks, it is `early`:
    before the step, since within it they are not at the same collective.
    """

    def __init__(
        self, items: Iterator[Any], count: Callable[[Any], Mapping[str, float]], device: Device, *, early: bool = False
    ) -> None:
        self._items, self._count, self._device, self._is_early = items, count, device, early
        self._copies = torch.cuda.Stream() if device.is_cuda else None
        self._ready: DeviceBatch | Exception | None = None

    def __next__(self) -> DeviceBatch:
        ready, self._ready = self._ready or self._fetch(), None
        if isinstance(ready, Exception):
            raise ready
        if self._copies is not None:
            torch.cuda.current_stream().wait_stream(self._copies)
        if self._is_early:
            self.prefetch()
        return ready

    def prefetch(self) -> DeviceBatch | None:
        """Return the next batch. The end of the batches, or a failure, is kept until the step that it belongs to."""
        try:
            self._ready = self._ready or self._fetch()
        except Exception as error:
            self._ready = error
        return None if isinstance(self._ready, Exception) else self._ready

    def _fetch(self) -> DeviceBatch:
        if isinstance(item := next(self._items), InputError):
            raise item
        whole, parts = item
        counts: Counter[str] = Counter()
        for k, part in enumerate(parts):  # On the host, where counting waits for nothing.
            own = self._count(part.data)
            counts.update(own)
            if not any(own.values()):
                parts[k] = part._replace(is_void=True)
        if not self._device.is_cpu:
            parts = [part._replace(data=moved(part.data, self._device.where, self._copy)) for part in parts]
        return DeviceBatch(whole, parts, counts)

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._copies is None or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return tensor.to(self._device.where)
        if torch._debug_has_internal_overlap(tensor):  # An expanded tensor, such as position ids, cannot be pinned.
            tensor = tensor.contiguous()
        with torch.cuda.stream(self._copies):
            copy = tensor.pin_memory().to(self._device.where, non_blocking=True)
        copy.record_stream(torch.cuda.current_stream())  # Or the next copy could take its memory too early.
        return copy
