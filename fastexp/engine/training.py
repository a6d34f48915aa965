"""A training job, from its config to its result."""

import time
from itertools import islice, takewhile
from pathlib import Path

from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.checked import Checks
from fastexp.engine.device import Device, explaining_device_errors
from fastexp.engine.draws import Position, draws
from fastexp.engine.evaluation import evaluate
from fastexp.engine.gradients import LossScale
from fastexp.engine.loop import Trainer
from fastexp.engine.parts import Parts, build_parts, check_parts
from fastexp.engine.preparation import dataset_component, find_or_prepare
from fastexp.engine.recorder import Recorder
from fastexp.engine.stopwatch import CudaClock, Stopwatch
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.terminal import log

TRAINED_STEPS = 100
"""How many steps a shortened settling job checks from the candidate's last checkpoint."""
LESS_MEMORY = (
    "Use a smaller batch (sampler.batch_size, max_tokens or n_labels), a smaller model, or trainer.precision=bfloat16."
)


@explaining_device_errors(LESS_MEMORY)
def train(folder: RunFolder, config: Config) -> None:
    if config.export:
        raise InputError("export is for `python -m fastexp.prepare`.")
    head = check_parts(config)
    device = Device.set_up(config.trainer)
    component = dataset_component(config)
    dataset = component.build()
    prepared = find_or_prepare(component, dataset, folder, config)

    watch, started = Stopwatch(CudaClock() if device.is_cuda else None), time.time()
    with watch.phase("setup"):
        parts = build_parts(config, component, dataset, head, device)
        total_steps = _planned_steps(config, parts)
        n_steps = config.check.until + TRAINED_STEPS if config.check.until else total_steps
        checks = Checks(parts, config, device, watch, n_steps, folder.mismatch_file)
        recorder = Recorder(folder, config, parts, watch)
        loss_scale = LossScale() if device.precision == "float16" else None
        trainer = Trainer(config, parts, device, checks, recorder, watch, total_steps, loss_scale)
    n_weights = sum(parameter.numel() for parameter in parts.task.parameters())
    log.info(f"Training {n_weights:,} weights for {n_steps:,} steps on {device.name}, {config.trainer.threads} threads")

    try:
        _fit(trainer)
        checks.refuse_unchecked()
        folder.update_result(weights_sha256=checkpoints.weights_sha256(parts.task))
        if not config.check.settles and prepared.splits.get("test"):
            with watch.phase("test"):
                parts.task.load_state_dict(checkpoints.load(folder.checkpoint_file("best"))["weights"])
                recorder.test(evaluate(parts.task, dataset.open("test"), device))
    finally:
        summary, ended = recorder.summary(), time.time()
        folder.update_result(
            **summary,
            checks=checks.summary(),
            time_s={**watch.totals, "total": ended - started},
            started=started,
            ended=ended,
            device=device.name,
            numerics=device.numerics,
            peak_device_mb=device.peak_memory_mb,
        )


def _planned_steps(config: Config, parts: Parts) -> int:
    epochs, steps = config.trainer.epoch_limit, config.trainer.max_steps
    limits = [limit for limit in (steps, epochs and epochs * len(parts.sampler)) if limit is not None]
    return max(min(limits), 1)


def _fit(trainer: Trainer) -> None:
    config, parts = trainer.config, trainer.parts
    epochs = config.trainer.epoch_limit
    planned = islice(draws(parts.sampler, len(parts.train), config.seed), config.trainer.max_steps)
    planned_draws = takewhile(lambda draw: epochs is None or draw.epoch < epochs, planned)
    if config.check.settles is None or config.check.until is None:
        trainer.fit(planned_draws, trainer.total_steps, validate=config.check.settles is None)
        return

    # Some faults show only once the model has learned something, so the check goes on from the trained weights.
    last = RunFolder(Path(config.check.settles)).checkpoint_file("last")
    if not last.exists():
        raise InputError(f"check.settles: there is no checkpoint {last}. Unset check.until to check the whole run.")
    trainer.fit(islice(planned_draws, config.check.until), config.check.until, validate=False)
    saved = checkpoints.load(last)
    parts.task.load_state_dict(saved["weights"])
    for optimizer, state in zip(parts.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    if saved.get("loss_scale"):
        trainer.loss_scale = LossScale(**saved["loss_scale"])
    start = Position(saved["step"], saved["epoch"], saved["offset"])
    further = draws(parts.sampler, len(parts.train), config.seed, start)
    trainer.fit(islice(further, TRAINED_STEPS), TRAINED_STEPS, validate=False)
