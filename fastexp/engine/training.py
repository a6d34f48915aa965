"""A training job, from its config to its result."""

import time
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.checked import Checks, Mismatch
from fastexp.engine.device import Device, explaining_lack_of_memory
from fastexp.engine.draws import Draw, Position, draws
from fastexp.engine.finishing import finish
from fastexp.engine.loop import Trainer
from fastexp.engine.loss_timer import LOSS_SPAN, time_loss
from fastexp.engine.parts import build_parts, check_parts
from fastexp.engine.preparation import dataset_component, find_or_prepare
from fastexp.engine.processes import Member
from fastexp.engine.ranks import Ranks
from fastexp.engine.recorder import Recorder
from fastexp.engine.resume import resume
from fastexp.engine.snapshots import restore
from fastexp.engine.step import Stepper
from fastexp.engine.stopwatch import CudaClock, Stopwatch
from fastexp.engine.warm_start import read_start, warm_start
from fastexp.protocols import Dataset, Prepared
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.terminal import log

TRAINED_STEPS = 100
"""The most steps that a shortened settling job checks from the candidate's last checkpoint."""
CHECKED_VALIDATION_BATCHES = 2
LESS_MEMORY = (
    "Raise trainer.accumulate, or use a smaller batch (sampler.batch_size, max_tokens or n_labels), a smaller model, "
    "or trainer.precision=bfloat16."
)


@explaining_lack_of_memory(LESS_MEMORY)
def train(folder: RunFolder, config: Config, member: Member) -> None:
    if config.export:
        raise InputError("export is for `python -m fastexp.prepare`.")
    head = check_parts(config)
    device, ranks = Device.set_up(config.trainer, member.local_rank), Ranks(member)
    earlier = ranks.from_first(folder.read_result())
    goes_on = earlier.get("resumed_from") is not None and ranks.from_first(folder.checkpoint_file("last").exists())
    trained = None if goes_on or config.init_from is None else read_start(Path(config.init_from))
    component = dataset_component(config)
    dataset = component.build()
    prepared = _prepare(component, dataset, folder, config, ranks)
    ranks.start_training(device.where)

    watch, started = Stopwatch(CudaClock() if device.is_cuda else None), time.time()
    with watch.phase("setup"):
        parts = build_parts(config, component, dataset, head, device)
        if trained:
            warm_start(parts, trained, config.seed)
        ranks.copy_from_first(parts.task.parameters())
        n_steps = config.check.until + _n_trained_steps(config) if config.check.until else parts.total_steps
        checks = Checks(parts, config, device, watch, n_steps, folder.mismatch_file, checks_shared_parts=ranks.is_first)
        if not parts.components["loss"].is_checked:
            time_loss(parts.task.get_submodule("loss"), watch)
        recorder = Recorder(folder, config, parts, watch, writes=ranks.is_first)
        trainer = Trainer(Stepper(config, parts, device, ranks, checks, watch), recorder, prepared.fingerprint)
        start, validates = (
            (Position(), False) if earlier.get("resumed_from") is None else resume(trainer, folder, earlier)
        )
    n_weights = sum(parameter.numel() for parameter in parts.task.parameters())
    where = f"{f'{ranks.count} ranks of ' * (ranks.count > 1)}{device.name}, {config.trainer.threads} threads"
    log.info(f"Training {n_weights:,} weights for {n_steps - start.step:,} steps on {where}")

    others_mb: list[float] = []
    try:
        if ranks.is_first:
            folder.update_result(started=started, device=device.name, numerics=device.numerics)
        if validates:
            trainer.validate(start)
        _fit(trainer, start)
        if ranks.is_first:
            checks.refuse_unchecked()
            folder.update_result(weights_sha256=checkpoints.weights_sha256(parts.task))
        if not config.check.settles:
            finish(trainer, folder, has_test=bool(prepared.splits.get("test")))
        others_mb = ranks.gather(recorder.peak_rss_mb)[1:]
        ranks.leave()
    except Mismatch:
        folder.update_result(checks=checks.summary())
        raise
    finally:
        if ranks.is_first:
            summary, ended = recorder.summary(), time.time()
            folder.update_result(
                **summary,
                checks=folder.read_result()["checks"] or checks.summary(),  # Another rank may have found a mismatch.
                time_s={**{name: s for name, s in watch.totals.items() if name != LOSS_SPAN}, "total": ended - started},
                ended=ended,
                peak_rss_mb=recorder.peak_rss_mb + sum(others_mb),
                peak_device_mb=device.peak_memory_mb,
            )


def _prepare(component: Component, dataset: Dataset, folder: RunFolder, config: Config, ranks: Ranks) -> Prepared:
    """The first rank builds the store. A rank on a machine with a cache of its own then builds it there."""
    first = ranks.from_first(find_or_prepare(component, dataset, folder, config) if ranks.is_first else None)
    fingerprints = ranks.gather((first if ranks.is_first else dataset.prepare()).fingerprint)
    if others := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != first.fingerprint]:
        raise InputError(f"Rank {others[0]} has other data than rank 0. Every machine needs the same files.")
    prepared: Prepared = first
    return prepared


def _fit(trainer: Trainer, start: Position) -> None:
    config, parts = trainer.step.config, trainer.step.parts

    def draws_from(position: Position) -> Iterator[Draw]:
        return draws(parts.sampler, len(parts.train), config.seed, position)

    epochs, steps = config.trainer.epoch_limit, config.trainer.max_steps
    planned = islice(draws_from(start), None if steps is None else steps - start.step)
    planned_draws = takewhile(lambda draw: epochs is None or draw.epoch < epochs, planned)
    if config.check.settles is None or config.check.until is None:
        trainer.fit(planned_draws, parts.total_steps - start.step, saves=config.check.settles is None)
        if config.check.settles is not None:
            trainer.check_validation(CHECKED_VALIDATION_BATCHES)
        return

    # Some faults show only once the model has learned something, so the check goes on from the trained weights.
    last = RunFolder(Path(config.check.settles)).checkpoint_file("last")
    if not last.exists():
        raise InputError(f"check.settles: there is no checkpoint {last}. Unset check.until to check the whole run.")
    trainer.fit(islice(planned_draws, config.check.until), config.check.until, saves=False)
    trained, n_steps = restore(trainer.step, checkpoints.load(last)), _n_trained_steps(config)
    trainer.check_validation(CHECKED_VALIDATION_BATCHES)
    trainer.fit(islice(draws_from(trained), n_steps), n_steps, saves=False)


def _n_trained_steps(config: Config) -> int:
    return min(config.check.until or TRAINED_STEPS, TRAINED_STEPS)
