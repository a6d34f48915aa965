"""Which items each step trains on."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.engine.seeds import Stream, seed_generators
from fastexp.protocols import Sampler
from fastexp.support.errors import InputError


class Position(NamedTuple):
    """How far a run has come: the steps and epochs it has finished, and the batches of the epoch it is in."""

    step: int = 0
    epoch: int = 0
    offset: int = 0


class Draw(NamedTuple):
    step: int
    """From 1."""
    epoch: int
    """From 0, as `set_epoch` takes it."""
    offset: int
    ends_epoch: bool
    indices: NDArray[np.int64]

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.indices.astype("<i8").tobytes())

    @property
    def position_after(self) -> Position:
        return Position(self.step, *((self.epoch + 1, 0) if self.ends_epoch else (self.epoch, self.offset + 1)))


def draws(sampler: Sampler, n_items: int, seed: int, start: Position | None = None) -> Iterator[Draw]:
    """The sampler's batches from `start` on, epoch after epoch without end."""
    step, first_epoch, first_offset = start or Position()
    for epoch in count(first_epoch):
        batches = _epoch(sampler, n_items, seed, epoch)
        upcoming = next(batches, None)
        if upcoming is None:
            raise InputError(f"The sampler gives no batch for the {n_items:,} training items.")
        for offset in count():
            indices, upcoming = upcoming, next(batches, None)
            if (epoch, offset) >= (first_epoch, first_offset):
                step += 1
                yield Draw(step, epoch, offset, upcoming is None, indices)
            if upcoming is None:
                break


def _epoch(sampler: Sampler, n_items: int, seed: int, epoch: int) -> Iterator[NDArray[np.int64]]:
    seed_generators(seed, Stream.SAMPLER, epoch, 0)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    for offset, batch in enumerate(sampler, 1):
        indices = np.array(batch)
        if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
            raise InputError(f"The sampler must give batches as non-empty lists of integers, but gave {batch!r:.80}.")
        indices = indices.astype(np.int64, copy=False)
        if indices.view(np.uint64).max() >= n_items:  # So a negative one is too large.
            outside = indices[(indices < 0) | (indices >= n_items)][0]
            raise InputError(f"The sampler gave the index {outside}, but the items are 0 to {n_items - 1}.")
        yield indices
        seed_generators(seed, Stream.SAMPLER, epoch, offset)
