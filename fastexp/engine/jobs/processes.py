"""Running a stage of a job in fresh processes, so that its peak memory is its own, and a crash ends nothing else."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeAlias

from fastexp.engine.jobs.forking import CAN_FORK, POLL_S, Forked, Preload
from fastexp.result import has_trained
from fastexp.run_folder import RunFolder
from fastexp.support.machine import Member
from fastexp.support.terminal import EXIT_INTERRUPTED, log

Stage = Literal["train", "prepare", "store", "reference-store", "race", "first-step"]
"""The two commands; building a store for either; and taking steps to time them, or to see whether they have changed."""
TORCH_STAGES = ("train", "race", "first-step")
"""The others are measured without torch."""
Process: TypeAlias = "subprocess.Popen[bytes] | Forked"
WORKER = (sys.executable, "-m", "fastexp.engine.jobs.worker")
SAVING_GRACE_S = 300
FAILING_GRACE_S = 3


@contextmanager
def started(
    stage: Stage, folder: RunFolder, n_ranks: int = 1, preload: Preload | None = None
) -> Iterator[list[Process]]:
    """Yield a process for each rank. None outlives the block."""
    workers: list[Process] = []
    with TemporaryDirectory(prefix="fastexp-") as scratch:
        try:
            for rank in range(n_ranks):
                member = json.dumps(Member(rank, n_ranks, rank, Path(scratch, "ranks").as_uri()))
                arguments = stage, str(folder.path), str(os.getpid()), member
                if CAN_FORK and stage in TORCH_STAGES:
                    workers.append(Forked((*WORKER, "serve"), arguments, Path(scratch, f"status-{rank}"), preload))
                else:
                    workers.append(subprocess.Popen([*WORKER, *arguments]))
            yield workers
        finally:
            _kill(workers)


def run_stage(stage: Stage, folder: RunFolder, n_ranks: int = 1) -> bool:
    """Whether it succeeded. If not, the folder's result says why, and the user has been told."""
    with started(stage, folder, n_ranks) as workers:
        try:
            _wait(lambda codes: any(codes) or _have_ended(codes), workers)
            is_interrupted = EXIT_INTERRUPTED in [worker.poll() for worker in workers]
            codes = _wait(_have_ended, workers, _saving_s(folder) if is_interrupted else FAILING_GRACE_S)
        except KeyboardInterrupt:
            # Ctrl-C in a terminal reaches them too, but a signal to this process does not. On Windows this would kill.
            for worker in workers if os.name == "posix" else []:
                worker.terminate()
            with suppress(KeyboardInterrupt):
                _wait(_have_ended, workers, _saving_s(folder))
            _kill(workers)
            folder.end("interrupted", "Interrupted.")
            raise
    if any(codes):
        _report(stage, folder, codes)
    return not any(codes)


def _saving_s(folder: RunFolder) -> float:
    """Before training there is nothing to save, and a rank may be waiting for one that has gone."""
    return SAVING_GRACE_S if has_trained(folder.read_result()) else FAILING_GRACE_S


def _have_ended(codes: list[int | None]) -> bool:
    return None not in codes


def _wait(
    is_over: Callable[[list[int | None]], bool], workers: Sequence[Process], limit_s: float = float("inf")
) -> list[int | None]:
    deadline = time.monotonic() + limit_s
    while not is_over(codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return codes


def _kill(workers: Sequence[Process]) -> None:
    for worker in workers:
        worker.kill()
    _wait(_have_ended, workers)


def _report(stage: Stage, folder: RunFolder, codes: list[int | None]) -> None:
    """A rank that was killed makes the others fail, so it is the one to name."""
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)
    who = f"Rank {rank}" if len(codes) > 1 else f"The {stage} process"
    if code < 0:
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        message = f"{who} was killed by {signal.Signals(-code).name}{hint}."
    else:
        message = f"{who} ended with exit status {code}."
    if folder.end("interrupted" if code == EXIT_INTERRUPTED else "killed" if code < 0 else "failed", message):
        log.error(message)
