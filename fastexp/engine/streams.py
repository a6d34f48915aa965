"""Training batches from a stream, through torchdata's StatefulDataLoader.

Each loader worker of each rank is a lane. A stream that splits itself among them is read once, and the ranks' batches
together make a step's. Any other is read whole by every lane, which keeps its own rows of its own batches.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, islice
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from fastexp.engine.data import (
    GlobalBatch,
    MicroBatch,
    Partition,
    Position,
    Purpose,
    Streamed,
    row_seeds,
    start_worker,
    stop_workers,
    unchanged,
)
from fastexp.engine.distributed import Ranks
from fastexp.protocols import Stream
from fastexp.support.errors import InputError
from fastexp.support.terminal import log

MOST_GROWTH = 1.5
"""Of an epoch over the count of items, which a random filter can vary."""


class Piece(NamedTuple):
    """What one lane gives to a step: its micro-batches, out of `n_rows` that it read."""

    n_rows: int
    micro_batches: list[MicroBatch]


@dataclass
class Lanes(IterableDataset[Piece | InputError]):
    """One rank's lanes in one epoch. Each worker has a copy."""

    stream: Stream
    seed: int
    epoch: int
    batch_size: int
    partition: Partition
    is_split: bool

    def __post_init__(self) -> None:
        self._saved: Mapping[str, Any] | None = None
        self._items: Any = None
        self._n_batches = 0

    def __iter__(self) -> Iterator[Piece | InputError]:
        try:
            yield from self._pieces()
        except InputError as error:  # If it were raised, the loader would put a traceback into its message.
            yield error

    def _pieces(self) -> Iterator[Piece]:
        info, partition, size = get_worker_info(), self.partition, self.batch_size
        worker, n_workers = (info.id, info.num_workers) if info else (0, 1)
        lane, n_lanes = 0, 1
        if self.is_split:
            lane, n_lanes = partition.rank * n_workers + worker, partition.n_ranks * n_workers
            size = len(range(partition.rank, size, partition.n_ranks))
            partition = Partition(per_rank=partition.per_rank)
        items = self.stream.open_pass(self.seed, self.epoch, lane, n_lanes)
        if self._saved:
            items.load_state_dict(self._saved["items"])
            self._n_batches = self._saved["n_batches"]
        self._items = items
        while rows := list(islice(items, size)):
            number, self._n_batches = self._n_batches, self._n_batches + 1
            if self.is_split or number % n_workers == worker:
                place = (self.epoch << 44) + number * n_lanes + lane
                seeds, parts = row_seeds(self.seed, Purpose.ROWS, place, len(rows)), []
                for part in partition.own(len(rows)):
                    positions = [number * size + row for row in part.rows]
                    own = rows[part.rows.start : part.rows.stop]
                    parts.append(part._replace(data=self.stream.collate(own, positions, int(seeds[part.rows.start]))))
                yield Piece(len(rows), parts)

    def state_dict(self) -> Mapping[str, Any]:
        if self._items is None:
            return self._saved or {}
        return {"items": self._items.state_dict(), "n_batches": self._n_batches}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved


class StreamReader:
    """Yields a stream's batches with their data. Each has a `bookmark`, which returns what resumes after it."""

    def __init__(
        self, stream: Stream, seed: int, sampler: Any, partition: Partition, workers: int, ranks: Ranks
    ) -> None:
        self._stream, self._workers, self._ranks = stream, workers, ranks
        batch_size, self._n_items = sampler.batch_size, len(sampler) * sampler.batch_size
        n_lanes = ranks.count * max(workers, 1)
        # The rows of a loss that compares them must be spread over the ranks as `Partition` says.
        may_split = n_lanes > 1 and batch_size >= ranks.count and not (partition.couples_rows and ranks.count > 1)
        self._is_split: bool = ranks.from_first(ranks.is_first and may_split and stream.splits_itself(n_lanes))
        self.needs_all_ranks = self._is_split and ranks.count > 1
        self._layout = [ranks.count, workers, self._is_split]
        self._lanes = partial(Lanes, stream, seed, batch_size=batch_size, partition=partition, is_split=self._is_split)
        if self._is_split:
            log.info(f"The stream splits itself among {n_lanes} readers, so its batches depend on their number")
        elif n_lanes > 1:
            log.info(f"The stream is not split at its source, so each of {n_lanes} readers goes through all of it")

    def check_layout(self, start: Position, bookmark: Mapping[str, Any] | None) -> None:
        """Refuse to resume where other readers would lose or repeat items."""
        if (
            start.offset
            and bookmark
            and bookmark["layout"] != self._layout
            and (self._is_split or bookmark["layout"][2])
        ):
            ranks, workers, _ = bookmark["layout"]
            raise InputError(
                "The stream is split among its readers, so within an epoch it can go on only with "
                f"trainer.ranks={ranks} and trainer.workers={workers}."
            )

    def batches(self, start: Position, bookmark: Mapping[str, Any] | None, first: int | None) -> Iterator[GlobalBatch]:
        """Yield the batches from `start` on, epoch after epoch. With `first`, each is so many batches of the first."""
        step, n_read = start.step, bookmark["n_read"] if bookmark and start.offset else 0
        for epoch in count(start.epoch):
            skipped = start.offset if epoch == start.epoch else 0
            with closing(self._epoch(0 if first else epoch, skipped, bookmark if skipped else None)) as steps:
                for offset, (sizes, piece, mark, is_last) in enumerate(steps, skipped):
                    step, n_rows, is_last = step + 1, sum(sizes), is_last or offset + 1 == first
                    self._refuse_repeats(n_read + n_rows)
                    indices, n_read = np.arange(n_read, n_read + n_rows), 0 if is_last else n_read + n_rows
                    bookmark_after = partial(_bookmark, mark, n_read, self._layout)
                    parts = self._numbered(piece.micro_batches, sizes) if piece else []
                    lanes = self._ranks.count * max(self._workers, 1) if self._is_split else 0
                    yield GlobalBatch(step, epoch, offset, is_last, indices, Streamed(parts, bookmark_after, lanes))
                    if is_last:
                        break

    def _refuse_repeats(self, n_read: int) -> None:
        if self._is_split and n_read > MOST_GROWTH * self._n_items:
            raise InputError(
                f"The stream has at most {self._n_items:,} items, but its readers have given {n_read:,} in this "
                "epoch. It looks at get_worker_info(), so it must also split its items by that."
            )

    def _numbered(self, parts: list[MicroBatch], sizes: list[int]) -> list[MicroBatch]:
        """Give a rank's micro-batches their places in the global batch."""
        if not self.needs_all_ranks:
            return parts
        rank, n_ranks, start = self._ranks.rank, self._ranks.count, [0, *accumulate(sizes)][self._ranks.rank]
        return [
            MicroBatch(part.number * n_ranks + rank, range(start + part.rows.start, start + part.rows.stop), part.data)
            for part in parts
        ]

    def _epoch(self, epoch: int, skipped: int, bookmark: Mapping[str, Any] | None) -> Any:
        """Yield for each step the ranks' rows, this rank's piece, what marks the place, and whether it is the last."""
        with closing(self._resumed(epoch, skipped, bookmark)) as pieces:
            piece, state = next(pieces, (None, None))
            sizes = self._sizes(piece)
            if not any(sizes):
                raise InputError(f"The training stream has no items {'left ' if skipped else ''}in epoch {epoch + 1}.")
            while any(sizes):
                upcoming, upcoming_state = next(pieces, (None, None))
                upcoming_sizes = self._sizes(upcoming)
                yield sizes, piece, partial(self._mark, state, upcoming), not any(upcoming_sizes)
                piece, state, sizes = upcoming, upcoming_state, upcoming_sizes

    def _sizes(self, piece: Piece | None) -> list[int]:
        n_rows = piece.n_rows if piece else 0
        return [int(size) for (size,) in self._ranks.gather_numbers([n_rows])] if self.needs_all_ranks else [n_rows]

    def _mark(self, state: Any, upcoming: Piece | None) -> dict[str, Any]:
        return {"loader": state, "next": self._digest(upcoming)}

    def _digest(self, piece: Piece | None) -> str | None:
        return self._stream.digest([part.data for part in piece.micro_batches]) if piece else None

    def _resumed(self, epoch: int, skipped: int, bookmark: Mapping[str, Any] | None) -> Any:
        """Yield the pieces after the first `skipped`, each with the loader's state after it."""
        if bookmark and bookmark["layout"] != self._layout:
            bookmark = None
        if bookmark and bookmark["next"] is None:  # This rank's lanes have ended.
            return
        if bookmark:
            with closing(self._load(epoch, bookmark["loader"])) as pieces:
                first = (None, None)
                with suppress(InputError):  # Reading up to the place shows whether the fault is the state's.
                    first = next(pieces, first)
                if self._digest(first[0]) == bookmark["next"]:
                    yield first
                    yield from pieces
                    return
        if skipped:
            log.info(f"The stream cannot go straight to its place, so this epoch's {skipped:,} batches are read again")
        with closing(self._load(epoch, None)) as pieces:
            for number, (piece, state) in enumerate(islice(pieces, skipped, None)):
                if bookmark and not number and self._digest(piece) != bookmark["next"]:
                    raise InputError("The stream no longer gives the batches that it gave, so the run cannot go on.")
                yield piece, state

    def _load(self, epoch: int, state: Any) -> Any:
        from torchdata.stateful_dataloader import StatefulDataLoader  # Only streams need its start-up time.

        with patch.dict(vars(torch), set_vital=lambda *_: None):  # torchdata 0.11 calls it, and torch warns.
            loader = StatefulDataLoader(
                self._lanes(epoch),
                batch_size=None,
                num_workers=self._workers,
                collate_fn=unchanged,
                worker_init_fn=partial(start_worker, os.getpid()),
                generator=torch.Generator(),  # Otherwise it draws from the global one.
            )
        if state:
            loader.load_state_dict(state)
        pieces = iter(loader)
        try:
            for piece in pieces:
                if isinstance(piece, InputError):
                    raise piece
                yield piece, loader.state_dict()
        finally:
            if self._workers:
                stop_workers(pieces)


def _bookmark(mark: Callable[[], dict[str, Any]], n_read: int, layout: list[Any]) -> dict[str, Any]:
    return {**mark(), "n_read": n_read, "layout": layout}
