"""Taking some of a run's steps again in a scratch folder: in turns for a race, or the first one as a test."""

import math
import os
import time
from collections.abc import Iterator
from itertools import chain, count, islice
from multiprocessing.connection import Client

import torch

from fastexp.config.schema import Config
from fastexp.engine.data import GlobalBatch
from fastexp.engine.jobs.race import address_file, ready_file
from fastexp.engine.jobs.training import set_up
from fastexp.engine.recording.timing import TIMED_STEPS, n_compiled_graphs
from fastexp.engine.trainer import Trainer
from fastexp.run_folder import RunFolder
from fastexp.support.machine import Member


def take_first_step(folder: RunFolder, config: Config, member: Member) -> None:
    """Record what a repeated sweep compares with a finished job: the first step, and a digest of the items."""
    trainer, _ = set_up(folder, config, member)
    trainer.fit(islice(trainer.planned_batches(), 1), 1, saves=False)
    trainer.recorder.flush()
    digest_items = getattr(trainer.parts.dataset, "digest_items", None)
    if trainer.ranks.is_first:
        is_wanted = folder.read_result().get("items_digest")  # Only if the job has one to compare it with.
        folder.record(
            device=trainer.device.name, items_digest=digest_items(math.inf) if digest_items and is_wanted else None
        )
    trainer.ranks.leave()


def take_turns(folder: RunFolder, config: Config, member: Member) -> None:
    """Take steps whenever the race asks, until it kills this process. `race.Racer` is the other end."""
    trainer, _ = set_up(folder, config, member, reads_no_item=True)
    trainer.watch.n_laps = TIMED_STEPS  # So that no hook times the loss.
    next(trainer.batches())  # The sampler's first epoch may load a kernel.
    ready_file(folder, member.rank).touch()
    race, epoch_starts_s = Client(address_file(folder).read_text()), list[float]()
    race.send((os.getpid(), trainer.device.name))

    with trainer.feeding(_batches(trainer, race.recv(), epoch_starts_s)) as feed:

        def time_steps(n_steps: int) -> float:
            began, n_epochs = time.perf_counter(), len(epoch_starts_s)
            for batch in islice(feed, n_steps):
                trainer.take_step(batch, feed.prefetch)
            if trainer.device.is_cuda:
                torch.cuda.synchronize()
            return time.perf_counter() - began - sum(epoch_starts_s[n_epochs:])

        while True:
            n_cold, n_timed = race.recv()
            time_steps(n_cold)
            n_graphs = n_compiled_graphs()
            step_s = time_steps(n_timed) / n_timed
            # A race is often shorter than an epoch, so every step pays its share of the sampler's work at the start.
            step_s += min(epoch_starts_s) / max(len(trainer.parts.sampler), 1)
            race.send(step_s if n_compiled_graphs() == n_graphs else None)


def _batches(trainer: Trainer, first: int, epoch_starts_s: list[float]) -> Iterator[GlobalBatch]:
    """Yield the run's batches from the `first` on, over and over. The list gets each epoch's time to start."""

    def timed() -> Iterator[GlobalBatch]:
        began = time.perf_counter()
        for batch in chain.from_iterable(trainer.planned_batches() for _ in count()):
            if batch.offset == 0:
                epoch_starts_s.append(time.perf_counter() - began)
            yield batch
            began = time.perf_counter()

    total = trainer.parts.total_steps
    for number, batch in enumerate(islice(timed(), first, None)):
        yield batch._replace(step=number % total + 1)  # The weights are fresh, so the schedule starts over too.
