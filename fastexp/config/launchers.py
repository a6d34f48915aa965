"""Jobs that a launcher runs in other processes: how they stop together with their command, or are requeued."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastexp.support.signals import REQUEUE_SIGNAL, interruption, is_alive

POLL_S = 0.2
LAST_SIGNAL_S = 60
_busy = threading.Lock()
_watching = threading.Event()


def stop_file(sweep: Path, launch: str) -> Path:
    """The command leaves this when it is interrupted, and waits. The launcher would kill jobs before they save."""
    return sweep / f".stop-{launch}"


@contextmanager
def following(command_pid: int, stop: Path) -> Iterator[None]:
    """The block is interrupted when the command is, or dies. In the second case the process then ends."""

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
    """submitit requeues a job, and exits, as soon as it gets its signal. Here the job saves a checkpoint first."""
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
