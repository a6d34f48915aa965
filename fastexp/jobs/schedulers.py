"""Jobs under a launcher or a scheduler: how they stop with their command, are requeued, and find their folder."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fastexp.support.files import digest_json
from fastexp.support.machine import torchrun_size
from fastexp.support.signals import REQUEUE_SIGNAL, interruption, is_alive
from fastexp.support.terminal import log

# Jobs that a launcher runs in other processes: how they stop together with their command, or are requeued.

POLL_S = 0.2
LAST_SIGNAL_S = 60
_busy = threading.Lock()
_watching = threading.Event()


def stop_file(sweep: Path, launch: str) -> Path:
    # The command leaves this when it is interrupted, and waits. The launcher would kill jobs before they save.
    return sweep / f".stop-{launch}"


@contextmanager
def following(command_pid: int, stop: Path) -> Iterator[None]:
    """Interrupt the block when the command is interrupted, or dies. In the second case the process then ends."""

    def watch() -> None:
        while is_alive(command_pid):
            if stop.exists() and _busy.locked():
                signal.raise_signal(signal.SIGTERM)
            time.sleep(POLL_S)
        while not _busy.acquire(timeout=POLL_S):
            signal.raise_signal(signal.SIGTERM)
        os._exit(1)

    if not _watching.is_set():
        _watching.set()
        for number in (signal.SIGINT, signal.SIGTERM):  # Between jobs, dying would make the launcher kill the others.
            signal.signal(number, lambda *_: None)
        threading.Thread(target=watch, daemon=True).start()
    with suppress(KeyboardInterrupt), interruption.handled(), _busy:
        yield


@contextmanager
def requeueing() -> Iterator[None]:
    # submitit requeues a job, and exits, as soon as it gets its signal. Here the job saves a checkpoint first.
    requeue = signal.getsignal(REQUEUE_SIGNAL) if REQUEUE_SIGNAL else None
    try:
        yield
    except KeyboardInterrupt:
        if callable(requeue) and REQUEUE_SIGNAL not in interruption.received:
            time.sleep(LAST_SIGNAL_S)  # Slurm sends SIGTERM both to cancel and to preempt. What follows tells which.
        raise
    finally:
        if callable(requeue) and REQUEUE_SIGNAL in interruption.received:
            requeue(REQUEUE_SIGNAL, None)


# A command that Slurm requeues or torchrun restarts is given again, word for word, and must find its folder.

NOTES = Path("outputs/.restarts")
"""Under the working folder, which unlike the cache is sure to be seen from the job's next machine."""


def earlier_folder(command: Sequence[str]) -> Path | None:
    """Return the run or sweep that an earlier attempt at this command began."""
    for note, may_be_repeat in _notes(command).items():
        if may_be_repeat and note.is_file():
            return Path(note.read_text(encoding="utf-8"))
    return None


def note_folder(command: Sequence[str], folder: Path) -> None:
    try:
        for note in _notes(command):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(str(folder), encoding="utf-8")
    except OSError as error:
        log.warning(f"If this job is restarted, it will not resume by itself: {error}")


def _notes(command: Sequence[str]) -> dict[Path, bool]:
    """Return the file for each scheduler that may repeat this command, and whether it may have done so already."""
    attempts = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        attempts[f"Slurm {job}"] = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if torchrun_size() and os.environ["RANK"] != "0":
        return {}
    if torchrun_size() and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        agent = psutil.Process(os.getppid())  # It outlives restarts, and does not count those that other nodes cause.
        attempts[f"torchrun {agent.pid} {agent.create_time()}"] = True
    return {NOTES / digest_json([name, *command]): may_be_repeat for name, may_be_repeat in attempts.items()}
