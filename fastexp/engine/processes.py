"""Running a stage of a job in a fresh process, which gives it a peak memory of its own and contains its death."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Literal

import psutil

from fastexp.run_folder import RunFolder
from fastexp.support.terminal import EXIT_INTERRUPTED, log

Stage = Literal["train", "prepare", "store", "reference-store"]
"""The two commands, and building a store for either."""
PARENT_POLL_S = 0.5
GRACE_S = 10


def run_stage(stage: Stage, folder: RunFolder) -> bool:
    """Whether it succeeded. If not, the folder's result says why, and the user has been told."""
    worker = subprocess.Popen([sys.executable, "-m", "fastexp.engine.worker", stage, folder.path, str(os.getpid())])
    try:
        code = worker.wait()
    except KeyboardInterrupt:
        _stop(worker)
        folder.end("interrupted", "Interrupted.")
        raise
    if code == EXIT_INTERRUPTED:
        raise KeyboardInterrupt
    if code != 0 and folder.read_result()["status"] == "running":
        if code < 0:
            hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
            folder.end("killed", f"The {stage} process was killed by {signal.Signals(-code).name}{hint}.")
        else:
            folder.end("failed", f"The {stage} process ended with exit status {code}.")
        log.error(folder.read_result()["error"])
    return code == 0


def exit_with_parent(parent_pid: int, folder: RunFolder) -> None:
    """End this process soon after its parent, however that dies."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(PARENT_POLL_S)
        try:
            folder.end("killed", "The command that started this job was killed.")
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    """Ctrl-C in a terminal reaches the worker too, but a signal sent to this process alone does not."""
    with suppress(subprocess.TimeoutExpired):
        worker.wait(1)
        return
    worker.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
    try:
        worker.wait(GRACE_S)
    except subprocess.TimeoutExpired:
        worker.kill()
