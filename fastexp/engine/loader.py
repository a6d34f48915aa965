"""Reading a rank's shares of each draw, here or in worker processes."""

import multiprocessing
import os
import signal
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from fastexp.engine.draws import Draw
from fastexp.engine.processes import exit_with_parent
from fastexp.engine.seeds import Stream, row_seeds, seed_generators
from fastexp.engine.shares import Share, Sharing
from fastexp.protocols import Split
from fastexp.support.errors import InputError
from fastexp.support.signals import STOP_SIGNALS

Batches = tuple[Draw, list[tuple[Share, Any]]]


def read_batch(split: Split, seed: int, draw: Draw, share: Share | None = None) -> Any:
    """A row's seed follows from its place in the global batch, whichever share it is in."""
    share = share or Share(0, slice(0, len(draw.indices)))
    seed_generators(seed, Stream.ROWS, draw.step, *share.stream)
    return split.read(draw.indices[share.rows], row_seeds(seed, Stream.ROWS, draw.step, share.rows.stop)[share.rows])


def read_for_evaluation(split: Split, indices: NDArray[np.int64]) -> Any:
    """Whatever is random in it is the same in every evaluation of every run, at any number of ranks."""
    seed_generators(0, Stream.EVALUATION, int(indices[0]))
    return split.read(indices, row_seeds(0, Stream.EVALUATION, int(indices[0]), len(indices)))


def load(
    split: Split, seed: int, draws: Iterable[Draw], sharing: Sharing, workers: int
) -> Generator[Batches, None, None]:
    """The same batches, in the same order, with any number of workers. Those live through all epochs."""
    reader, others = _Reader(split, seed, sharing), set(multiprocessing.active_children())
    loader: Iterable[Batches | InputError] = map(reader.__getitem__, draws)
    if workers:
        loader = DataLoader(
            reader,
            batch_size=None,
            sampler=draws,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, os.getpid()),
            generator=torch.Generator(),  # Otherwise it draws from the global one.
        )
    items = iter(loader)
    try:
        for item in items:
            if isinstance(item, InputError):
                raise item
            yield item
    finally:
        if workers:
            items._shutdown_workers()  # type: ignore[attr-defined]
            for stuck in set(multiprocessing.active_children()) - others:
                stuck.kill()


class _Reader(Dataset[Any]):
    def __init__(self, split: Split, seed: int, sharing: Sharing) -> None:
        self.split, self.seed, self.sharing = split, seed, sharing

    def __getitem__(self, draw: Draw) -> Batches | InputError:
        try:
            return draw, [(s, read_batch(self.split, self.seed, draw, s)) for s in self.sharing.own(len(draw.indices))]
        except InputError as error:  # If it were raised, the DataLoader would put a traceback into its message.
            return error


def _start_worker(parent_pid: int, worker: int) -> None:
    """A signal to the whole process group must not end the workers before the step that they feed is saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent(parent_pid)


def _unchanged(item: Any) -> Any:
    return item
