"""Training, and loading a trained model, from Python."""

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fastexp.jobs.command_line import Job, running_jobs
from fastexp.jobs.sweep import conclude
from fastexp.predict import find_checkpoint
from fastexp.report.files import report_paths
from fastexp.runs.folder import RunFolder
from fastexp.support.config_keys import named_targets
from fastexp.support.errors import InputError, check_choice
from fastexp.support.files import read_json
from fastexp.support.machine import check_device
from fastexp.support.terminal import log, logging_to
from fastexp.train import train

if TYPE_CHECKING:
    from torch import nn


def run(overrides: str | Sequence[str] = ()) -> dict[str, Any]:
    """Train as `fastexp train` would, and return the result. A run that is refused or fails raises `InputError`.

    A class that a notebook defines is named as `__main__.NAME`. Such a run stays in this process, on one rank.

    Args:
        overrides: The command line's words, such as `["dataset=criteo", "seed=1"]`, or the line as one string.

    Returns:
        The content of result.json, or with `-m` that of comparison.json, and under `folder` the path.
    """
    folders = []

    def run_job(job: Job) -> float:
        if any(target.startswith("__main__.") for target in named_targets(job.config)):
            if job.config["trainer"]["ranks"] > 1:
                raise InputError("Several ranks cannot import a class from __main__. Move it into a module.")
            trainer, compare = job.config["trainer"] | {"isolate": False}, job.config["compare"] | {"race": False}
            job = replace(job, config=job.config | {"trainer": trainer, "compare": compare})
        folders.append(job.folder)
        return train(job)

    words = shlex.split(overrides) if isinstance(overrides, str) else list(map(str, overrides))
    own, sys.argv = sys.argv, ["train", *words]
    try:
        with logging_to(), _raising(folders), running_jobs(run_job, report_paths) as sweep:
            if sweep:
                conclude(sweep)
                return {**read_json(sweep.folder / "comparison.json"), "folder": sweep.folder}
    finally:
        sys.argv = own
    if not folders:
        raise InputError(f"Nothing was trained by {shlex.join(words)}.")
    return {**RunFolder(folders[0]).read_result(), "folder": folders[0]}


@contextmanager
def _raising(folders: list[Path]) -> Iterator[None]:
    """Turn the command's exit into an exception that says why."""
    errors = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield
    except SystemExit as stop:
        if not errors and folders:  # It failed in a process of its own.
            errors.append(str(RunFolder(folders[-1]).read_result()["error"]))
        raise InputError(errors[-1] if errors else f"The command ended with status {stop.code}.") from None
    finally:
        log.removeFilter(note)


def load(
    run: str | Path | Mapping[str, Any], *, checkpoint: Literal["best", "last"] = "best", device: str = "cpu"
) -> "nn.Module":
    """Return a run's trained model, in evaluation mode. With `trainer.ema`, it has the averaged weights.

    Args:
        run: A run's folder, a checkpoint file, or what `fastexp.run` returned. It names classes to import, so trust
            it as you would code.
        checkpoint: Which of a folder's checkpoints to load.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
    """
    from fastexp.engine.device import Device
    from fastexp.engine.prediction import load_task

    check_choice("checkpoint", checkpoint, ("best", "last"))
    check_device("device", device)
    file = find_checkpoint(run["folder"] if isinstance(run, Mapping) else run, checkpoint)
    return load_task(file, Device.named(device)).get_submodule("model")
