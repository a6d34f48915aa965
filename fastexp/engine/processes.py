"""Running a stage of a job in fresh processes, which gives it a peak memory of its own and contains its death."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from fastexp.run_folder import RunFolder
from fastexp.support.signals import is_alive
from fastexp.support.terminal import EXIT_INTERRUPTED, log

Stage = Literal["train", "prepare", "store", "reference-store"]
"""The two commands, and building a store for either."""
POLL_S, PARENT_POLL_S = 0.02, 0.25
SAVING_GRACE_S = 300
FAILING_GRACE_S = 3


class Member(NamedTuple):
    """A process's place among the ranks of a job."""

    rank: int = 0
    n_ranks: int = 1
    local_rank: int = 0
    rendezvous: str = ""


class AlreadyReported(Exception):
    """Another process of this job has failed, and has said why."""


class RankLost(AlreadyReported):
    """Another rank has ended. If it could not say why, whoever started it does."""


def run_stage(stage: Stage, folder: RunFolder, n_ranks: int = 1) -> bool:
    """Whether it succeeded. If not, the folder's result says why, and the user has been told. No process is left."""
    workers: list[subprocess.Popen[bytes]] = []
    with TemporaryDirectory(prefix="fastexp-") as scratch:
        try:
            for rank in range(n_ranks):
                member = json.dumps(Member(rank, n_ranks, rank, Path(scratch, "ranks").as_uri()))
                line = [
                    sys.executable,
                    "-m",
                    "fastexp.engine.worker",
                    stage,
                    str(folder.path),
                    str(os.getpid()),
                    member,
                ]
                workers.append(subprocess.Popen(line))
            _wait(lambda codes: any(codes) or None not in codes, workers)
            is_saving = EXIT_INTERRUPTED in [worker.poll() for worker in workers] and "started" in folder.read_result()
            codes = _wait(lambda codes: None not in codes, workers, SAVING_GRACE_S if is_saving else FAILING_GRACE_S)
        except KeyboardInterrupt:
            # Ctrl-C in a terminal reaches them too, but a signal to this process does not. On Windows this would kill.
            for worker in workers if os.name == "posix" else []:
                worker.terminate()
            has_started = "started" in folder.read_result()  # Before that, a rank may be waiting for one that has gone.
            with suppress(KeyboardInterrupt):
                _wait(lambda codes: None not in codes, workers, SAVING_GRACE_S if has_started else FAILING_GRACE_S)
            _kill(workers)
            folder.end("interrupted", "Interrupted.")
            raise
        finally:
            _kill(workers)
    if any(codes):
        _report(stage, folder, codes)
    return not any(codes)


def exit_with_parent(parent_pid: int, last_words: Callable[[], object] = lambda: None) -> None:
    """End this process soon after that one, however it dies."""

    def watch() -> None:
        while is_alive(parent_pid):
            time.sleep(PARENT_POLL_S)
        try:
            last_words()
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _wait(
    is_over: Callable[[list[int | None]], bool], workers: "list[subprocess.Popen[bytes]]", limit_s: float = float("inf")
) -> list[int | None]:
    deadline = time.monotonic() + limit_s
    while not is_over(codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return codes


def _kill(workers: "list[subprocess.Popen[bytes]]") -> None:
    for worker in workers:
        worker.kill()
        worker.wait()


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
