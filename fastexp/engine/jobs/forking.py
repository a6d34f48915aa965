"""Starting a job's process in milliseconds, as a fork of a server that has imported torch and done nothing else.

multiprocessing's fork server would make loader workers pickle their dataset, would miss changes to the environment,
and its children skip `atexit`.
"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from fastexp.support.signals import STOP_SIGNALS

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
            self.process = subprocess.Popen([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()])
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
    """torch reads variables as it is imported, and `hydra.job.env_set` may give each job its own."""
    return Path.cwd(), {name: value for name, value in os.environ.items() if name != "HYDRA_FULL_ERROR"}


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
