"""Running a stage of a job in fresh processes, so that its peak memory is its own, and a crash ends nothing else."""

import atexit
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeAlias

import psutil

from fastexp.runs.folder import RunFolder, has_trained
from fastexp.support.machine import WAIT_POLICY, Member, lacks_idle_cores, usable_cores
from fastexp.support.signals import STOP_SIGNALS
from fastexp.support.terminal import EXIT_INTERRUPTED, log

# Starting a job's process in milliseconds, as a fork of a server that has imported torch and done nothing else.
# multiprocessing's fork server would make loader workers pickle their dataset, would miss changes to the environment,
# and its children skip `atexit`.

CAN_FORK = sys.platform == "linux"
"""Windows has no fork, and macOS's system libraries are not safe after one."""
POLL_S, LAST_WORDS_S = 0.01, 1

Preload = Callable[[], object]


class _Server:
    """The command's end of a server. The server ends when this is closed, or when the command dies."""

    current: "_Server | None" = None

    def __init__(self, command: Sequence[str]) -> None:
        self.surroundings = _surroundings()
        theirs, self.requests = multiprocessing.Pipe(duplex=False)
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())], pass_fds=[theirs.fileno()], env=_environment()
            )
        self.is_pristine = True
        atexit.register(self.close)

    def close(self) -> None:
        self.requests.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(LAST_WORDS_S)
        self.process.kill()

    @classmethod
    def get(cls, command: Sequence[str], *, must_be_pristine: bool) -> "_Server":
        """Return the running server, or a new one if the folder or the environment has changed since it began."""
        server = cls.current
        is_usable = server and server.process.poll() is None and server.surroundings == _surroundings()
        if server and is_usable and (server.is_pristine or not must_be_pristine):
            return server
        if server:
            server.close()
        cls.current = cls(command)
        return cls.current


def _surroundings() -> tuple[Path, dict[str, str]]:
    # torch reads variables as it is imported, and `hydra.job.env_set` may give each job its own.
    return Path.cwd(), {name: value for name, value in _environment().items() if name != "HYDRA_FULL_ERROR"}


_waiting: dict[str, str] = {}
"""How OpenMP's threads wait, as chosen for the latest job. Both sides of a race then wait alike."""


def _environment() -> dict[str, str]:
    return _waiting | dict(os.environ)


def _choose_waiting(n_threads: int) -> None:
    # Threads that spin make a step up to twice as fast on idle cores, and several times as slow on shared ones.
    _waiting.clear()
    if n_threads > 1 and WAIT_POLICY not in os.environ and lacks_idle_cores(n_threads):
        log.info(f"Other programs are using the cores, so this job runs with {WAIT_POLICY}=PASSIVE")
        _waiting[WAIT_POLICY] = "PASSIVE"


class Forked:
    """A child of the server, with the methods of `subprocess.Popen` that jobs use.

    Args:
        command: Starts the server, given the number of a pipe to pass to `serve`.
        status_file: A new file, to which the server appends the child's id, and then its exit status.
        preload: Called in the server first, to import more. Without it, the child's memory holds no such imports.
    """

    def __init__(
        self, command: Sequence[str], arguments: Sequence[str], status_file: Path, preload: Preload | None
    ) -> None:
        self._server, self._status_file = _Server.get(command, must_be_pristine=preload is None), status_file
        self._server.is_pristine = preload is None
        status_file.touch()
        self._server.requests.send((status_file, arguments, preload))

    def poll(self) -> int | None:
        server_status = self._server.process.poll()
        numbers = self._numbers()
        return numbers[1] if len(numbers) == 2 else server_status

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        numbers = self._numbers()
        if not numbers:  # The server is still importing.
            self._server.process.kill()
        elif len(numbers) == 1:
            with suppress(ProcessLookupError):
                os.kill(numbers[0], number)

    def _numbers(self) -> list[int]:
        return list(map(int, self._status_file.read_bytes().split()))


def serve(pipe: int) -> list[str]:
    """Fork for each request, until the command ends. Only the children return, each with its arguments."""
    requests, command_pid, children = Connection(pipe, writable=False), os.getppid(), dict[int, Path]()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # They are for the children, which save first.
    with suppress(EOFError):
        while os.getppid() == command_pid:
            if requests.poll(POLL_S):
                status_file, arguments, preload = requests.recv()
                if preload:
                    preload()
                pid = os.fork()
                if pid == 0:
                    requests.close()
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    return list(arguments)
                children[pid] = status_file
                _append(status_file, pid)
            for child in list(children):
                has_ended, status = os.waitpid(child, os.WNOHANG)
                if has_ended:
                    _append(children.pop(child), os.waitstatus_to_exitcode(status))
    for process in psutil.Process().children(recursive=True):  # One that a race has paused could not notice the end.
        with suppress(psutil.NoSuchProcess):
            process.resume()
    os._exit(0)


def _append(status_file: Path, number: int) -> None:
    with suppress(FileNotFoundError), status_file.open("a") as file:  # The command may have stopped waiting.
        file.write(f"{number}\n")


Stage = Literal["train", "prepare", "store", "reference-store", "race", "first-step"]
"""The two commands; building a store for either; and taking steps to time them, or to see whether they have changed."""
TORCH_STAGES = ("train", "race", "first-step")
"""The others are measured without torch."""
Process: TypeAlias = "subprocess.Popen[bytes] | Forked"
WORKER = (sys.executable, "-m", "fastexp.jobs.worker")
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
                    workers.append(subprocess.Popen([*WORKER, *arguments], env=_environment()))
            yield workers
        finally:
            _kill(workers)


def run_stage(stage: Stage, folder: RunFolder, n_ranks: int = 1) -> bool:
    """Run the stage, and return whether it succeeded."""
    # If not, the folder's result says why, and the user has been told.
    if stage == "train":
        _choose_waiting(n_ranks * (folder.read_saved_config()["trainer"]["threads"] or usable_cores(n_ranks)))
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
    # Before training there is nothing to save, and a rank may be waiting for one that has gone.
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
    # A rank that was killed makes the others fail, so it is the one to name.
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)
    who = f"Rank {rank}" if len(codes) > 1 else f"The {stage} process"
    if code < 0:
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        message = f"{who} was killed by {signal.Signals(-code).name}{hint}."
    else:
        message = f"{who} ended with exit status {code}."
    if folder.end("interrupted" if code == EXIT_INTERRUPTED else "killed" if code < 0 else "failed", message):
        log.error(message)
