"""A training job, from its config to its result, and rehearsals of some of its steps."""

import math
import os
import platform
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.build import Parts, build_parts, check_parts, read_start, warm_start
from fastexp.engine.checked import Checks, Mismatch
from fastexp.engine.data import GlobalBatch
from fastexp.engine.device import Device, explaining_lack_of_memory
from fastexp.engine.distributed import Ranks
from fastexp.engine.stopwatch import LOSS_SPAN, TIMED_STEPS, Stopwatch, n_compiled_graphs
from fastexp.engine.trainer import Trainer
from fastexp.engine.twin import Twin
from fastexp.jobs.preparation import dataset_component, find_or_prepare
from fastexp.jobs.race import address_file, ready_file
from fastexp.protocols import Dataset, DatasetMembers, Prepared
from fastexp.runs.folder import Result, RunFolder, is_resuming, is_same_data
from fastexp.support.devices import synchronize
from fastexp.support.errors import InputError
from fastexp.support.files import digest_file, digest_json
from fastexp.support.machine import Member, ProcessorTime
from fastexp.support.memory import libraries
from fastexp.support.sources import FileWatch, loaded_libraries, loaded_sources
from fastexp.support.terminal import log

TRAINED_STEPS = 100
"""The most steps that a shortened settling job checks from the candidate's last checkpoint."""
DIGESTING_S, DIGESTING_SHARE = 10, 0.1
"""A Dataset may take this long to digest all its items, or this share of the time that its job took."""
FEWEST_CORE_SECONDS = 1
"""To tell the load from. The system counts in hundredths of a second."""
LESS_MEMORY = (
    "Raise trainer.accumulate, or use a smaller batch (see sampler), a smaller model, or trainer.precision=bfloat16."
)


class Usage(NamedTuple):
    """What one rank took of its machine."""

    host: str
    peak_rss_mb: float
    libraries_mb: float
    processor: ProcessorTime


@explaining_lack_of_memory(LESS_MEMORY)
def train(folder: RunFolder, config: Config, member: Member) -> None:
    if not folder.read_result().get("in_sweep") or config.check.settles or member.rank:
        _train(folder, config, member)
        return
    with FileWatch([folder.path, Path(str(config.cache_dir))]) as watch:  # A repeated sweep may reuse this job.
        try:
            _train(folder, config, member, digests_items=True)
        finally:
            folder.record(files_read=watch.stamps | folder.read_result().get("files_read", {}))


def _train(folder: RunFolder, config: Config, member: Member, *, digests_items: bool = False) -> None:
    trainer, started = set_up(folder, config, member)
    ranks, checks, before = trainer.ranks, trainer.checks, ProcessorTime.now()
    usages: list[Usage] = []
    weights = trainer.parts.sharding.weights if trainer.parts.sharding else list(trainer.task.parameters())
    n_parameters = sum(weight.numel() for weight in weights)
    where = trainer.device.name if ranks.count == 1 else f"{ranks.count} ranks of {trainer.device.name}"
    n_steps = _n_steps(config, trainer.parts.total_steps) - trainer.position.step
    n_trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    share = f"{n_trained:,} of {n_parameters:,}" if n_trained < n_parameters else f"{n_parameters:,}"
    log.info(f"Training {share} weights for {n_steps:,} steps on {where}, {config.trainer.threads} threads")
    try:
        if ranks.is_first:
            in_distribution = trainer.parts.components["sampler"].is_equal_in_distribution
            folder.mark_training(started, trainer.device.name, trainer.device.numerics, n_parameters, in_distribution)
        if config.check.settles:
            _settle(trainer, RunFolder(Path(config.check.settles)))
        else:
            trainer.train()
        digest = checkpoints.weights_sha256(trainer.task, ranks) if ranks.is_first or config.trainer.shard else None
        if ranks.is_first:
            if checks:
                checks.refuse_unchecked()
            folder.record(weights_sha256=digest)
        if not config.check.settles:
            trainer.finish(has_test=bool(trainer.parts.prepared.splits.get("test")))
        usages = ranks.gather(_usage(trainer, before))
        ranks.leave()
    except Mismatch as mismatch:
        folder.record(checks=mismatch.summary)
        raise
    finally:
        if ranks.is_first:
            folder.mark_measured(_measurements(trainer, started, usages or [_usage(trainer, before)], bool(usages)))
    digest_items = DatasetMembers(trainer.parts.dataset).digest_items
    if digests_items and digest_items:
        limit_s = max(DIGESTING_S, DIGESTING_SHARE * (time.time() - started))
        folder.record(items_digest=digest_items(limit_s))


def set_up(folder: RunFolder, config: Config, member: Member, *, reads_no_item: bool = False) -> tuple[Trainer, float]:
    """Return the trainer, ready for its next step, and the time at which its data was ready.

    With `reads_no_item`, a dataset without a store is taken to be the one on record. Its fingerprint would read items,
    and so fill a cache that the dataset keeps.
    """
    if config.export or config.publish:
        raise InputError(f"{'export' if config.export else 'publish'} is for `python -m fastexp.prepare`.")
    head = check_parts(config)  # It imports every part.
    libraries.count_all_so_far()
    device, ranks = Device.set_up(config.trainer, member.local_rank), Ranks(member)
    earlier: Result = ranks.from_first(folder.read_result())
    has_weights = is_resuming(earlier) and ranks.from_first(folder.checkpoint_file("last").exists())
    trained = None
    if config.init_from is not None and not has_weights:
        trained = read_start(config, ranks if config.trainer.shard else None)
    component = dataset_component(config)
    dataset = component.build()
    if reads_no_item and earlier["data"] and not DatasetMembers(dataset).has_store:
        prepared = Prepared(earlier["data"]["fingerprint"], earlier["data"]["splits"])
    else:
        prepared = _prepare(component, dataset, folder, config, ranks)
    if earlier["data"] and not is_same_data(earlier["data"], ranks.from_first(folder.read_result()["data"])):
        store = earlier["data"].get("store")
        advice = f" Or use its store: dataset.path=null dataset.store={store}" if store and Path(store).is_dir() else ""
        if "rerun_of" in earlier:
            raise InputError(
                f"The data is not that of {earlier['rerun_of']}, so this would be no rerun of it. Restore the data. "
                f"To train on the new data with that config, copy its run.yaml to another folder.{advice}"
            )
        raise InputError(
            f"The data has changed since this run began, so it cannot go on. Restore it, or start anew.{advice}"
        )
    ranks.start_training(device.where, shards=bool(config.trainer.shard))

    watch, started = Stopwatch(device.where), time.time()
    with watch.phase("setup"):
        build = partial(_build, component, dataset, prepared, head, device, ranks, trained)
        parts = build(config)
        if ranks.is_first:
            folder.mark_loaded(loaded_sources(vars(config)), loaded_libraries())
            if trained:
                folder.record(init_from_digest=digest_file(trained["file"]))
            if config.check.against and config.compare.over:
                component = parts.components[config.compare.over.partition(".")[0]]
                folder.record(checked_against=digest_json(component.node["reference"]))
        checks = twin = None
        is_switch_checked = "checked" in (config.trainer.compile, config.trainer.shard)
        if is_switch_checked or any(part.is_checked for part in parts.components.values()):
            checked = build(replace(config, trainer=replace(config.trainer, shard=False))) if parts.sharding else parts
            n_steps, own_watch = (
                _n_steps(config, parts.total_steps),
                Stopwatch(device.where) if parts.sharding else watch,
            )
            checks = Checks(
                checked, config, device, own_watch, n_steps, folder.mismatch_file, is_first_rank=ranks.is_first
            )
            twin = Twin(checked, config, device, ranks, checks) if parts.sharding else None
        trainer = Trainer(folder, config, parts, device, ranks, checks, watch, twin)
        if is_resuming(earlier):
            trainer.resume()
    return trainer, started


def _build(
    component: Component,
    dataset: Dataset,
    prepared: Prepared,
    head: str,
    device: Device,
    ranks: Ranks,
    trained: dict[str, Any] | None,
    config: Config,
) -> Parts:
    parts = build_parts(config, component, dataset, prepared, head, device, ranks)
    if trained:
        warm_start(parts, trained, config.seed)
    if not parts.sharding:  # Sharding has done so.
        ranks.copy_from_first(parts.task.parameters())
    return parts


def _prepare(component: Component, dataset: Dataset, folder: RunFolder, config: Config, ranks: Ranks) -> Prepared:
    # The first rank builds the store. A rank on a machine with a cache of its own then builds it there.
    first: Prepared = ranks.from_first(find_or_prepare(component, dataset, folder, config) if ranks.is_first else None)
    fingerprints = ranks.gather((first if ranks.is_first else dataset.prepare()).fingerprint)
    if others := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != first.fingerprint]:
        raise InputError(
            f"Rank {others[0]} has other data than rank 0. Every machine needs the same files, and a Dataset must not "
            "split itself by rank: fastexp does that."
        )
    return first


def _settle(trainer: Trainer, candidate: RunFolder) -> None:
    """Repeat another run with checks, and save nothing: all of it, or its start and some steps from its end."""
    until, last = trainer.config.check.until, candidate.checkpoint_file("last")
    if until and not last.exists():
        raise InputError(f"check.settles: there is no checkpoint {last}. Unset check.until to check the whole run.")
    n_steps = until or trainer.parts.total_steps
    if candidate.result_file.exists() and (result := candidate.read_result())["status"] == "finished":
        n_steps = min(until or result["steps"], result["steps"])  # It may have stopped early, or a stream given more.
    trainer.fit(
        islice(trainer.planned_batches(), n_steps), n_steps, saves=False, replays=candidate.read_all_validations()
    )
    if until:  # Some bugs show only once the model has learned something.
        trainer.load_state_dict(trainer.read(last), with_records=False)
    with trainer.watch.phase("validation"):
        trainer.check_evaluation("val")
        if trainer.parts.components["dataset"].is_checked and trainer.ranks.is_first:
            for split in ("val", "test") if trainer.parts.prepared.splits.get("test") else ("val",):
                (trainer.twin or trainer).evaluator.check_data(split)
    if until:
        n_steps = min(until, TRAINED_STEPS)
        trainer.fit(islice(trainer.batches(), n_steps), n_steps, saves=False)


def _n_steps(config: Config, total_steps: int) -> int:
    until = config.check.until
    return until + min(until, TRAINED_STEPS) if until else total_steps


def _usage(trainer: Trainer, before: ProcessorTime) -> Usage:
    return Usage(platform.node(), trainer.recorder.peak_rss_mb, libraries.total_mb, ProcessorTime.now().since(before))


def _other_load(usages: list[Usage]) -> float | None:
    """Return the fraction of the first rank's cores that went to other programs."""
    first = usages[0]
    if first.processor.total < FEWEST_CORE_SECONDS:
        return None
    own = sum(usage.processor.own for usage in usages if usage.host == first.host)
    return max(first.processor.busy - own, 0) / first.processor.total


def _measurements(trainer: Trainer, started: float, usages: list[Usage], finished: bool) -> Result:
    recorded, ended = trainer.recorder.close(finished=finished), time.time()
    phases = {name: seconds for name, seconds in trainer.watch.totals.items() if name != LOSS_SPAN}
    measured: Result = {
        "best_step": trainer.best[0][1] if trainer.best else None,
        "stopped_early": trainer.has_stopped_early,
        "tuned": {f"task.{key}": value for key, value in trainer.tuned.items()},
        "checks": trainer.checks.summary() if trainer.checks else None,
        "time_s": phases | {"total": ended - started},
        "ended": ended,
        "peak_rss_mb": sum(usage.peak_rss_mb for usage in usages),
        "peak_rss_mb_by_rank": [usage.peak_rss_mb for usage in usages],
        "libraries_mb": sum(min(usage.libraries_mb, usage.peak_rss_mb) for usage in usages),
        "other_load": _other_load(usages),
        "peak_device_mb": trainer.device.peak_memory_mb,
    }
    return {**recorded, **measured}


# Taking some of a run's steps again in a scratch folder: in turns for a race, or the first one as a test.


def take_first_step(folder: RunFolder, config: Config, member: Member) -> None:
    """Record what a repeated sweep compares with a finished job: the first step, and a digest of the items."""
    trainer, _ = set_up(folder, config, member)
    trainer.fit(islice(trainer.planned_batches(), 1), 1, saves=False)
    trainer.recorder.flush()
    digest_items = DatasetMembers(trainer.parts.dataset).digest_items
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
            synchronize(trainer.device.where)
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
