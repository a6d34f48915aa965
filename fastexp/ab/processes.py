"""Starting a script with a recorder in it, and talking to its processes."""

import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from fastexp.ab import cleaning
from fastexp.ab.recorder.files import MADE_FOLDERS
from fastexp.ab.recorder.messages import Message, receive, send
from fastexp.ab.recorder.settings import VARIABLE, Settings
from fastexp.support.machine import default_cache_dir

STARTUP = Path(__file__).parent / "startup"
POLL_S = 0.1
CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "FASTEXP_CACHE_DIR"),
)
CACHES = ("~/.cache", "~/Library/Caches", "~/.triton")
QUIET_TRACKERS = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "CLEARML_OFFLINE_MODE": "1",
}


class Script(NamedTuple):
    name: str
    command: str
    """For the shell."""
    folder: Path
    revision: str | None = None
    moved: tuple[str, str] | None = None
    """The working tree, and the revision's checkout."""


class Failed(Exception):
    """A run crashed or hung. The message says which, and where its log is."""

    def __init__(self, script: Script, message: str) -> None:
        super().__init__(message)
        self.script = script


class Refused(Exception):
    """A script does something that cannot be followed."""


@dataclass
class Workspace:
    scratch: Path
    logs: Path
    timeout_s: float
    """How long a run may stay silent."""
    _numbers: Iterator[int] = field(default_factory=count)

    def new_folder(self) -> Path:
        """With a short name, since it holds sockets, whose paths are limited to about 100 bytes."""
        (folder := self.scratch / str(next(self._numbers))).mkdir()
        return folder


@contextmanager
def workspace(logs: Path, timeout_s: float) -> Iterator[Workspace]:
    logs.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="ab-")).resolve()
    (scratch / MADE_FOLDERS).mkdir()
    cleaner = [sys.executable, "-m", cleaning.__name__, str(scratch)]
    with subprocess.Popen(cleaner, stdin=subprocess.PIPE, start_new_session=True):
        try:
            yield Workspace(scratch, logs, timeout_s)
        finally:
            cleaning.clean_up(scratch)


class Running(ExitStack):
    """One run of a script, with all its ranks. Leaving the block kills it.

    Args:
        label: Names the run in messages, and its log file.
        threads: For each process, unless the environment says otherwise.
        settings: Those of the recorder.
    """

    def __init__(
        self, script: Script, label: str, space: Workspace, threads: int | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.script, self.label, self.folder = script, label, space.new_folder()
        self.log = space.logs / f"{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')}.log"
        self._timeout_s = space.timeout_s
        self._connections: list[Connection] = []
        environment = _environment(self.folder, threads, in_float32=settings.get("in_float32", False))
        caches = [*map(os.path.expanduser, CACHES), *filter(None, map(environment.get, CACHE_VARIABLES))]
        own = Settings(
            str(space.scratch), str(self.folder), [*map(os.path.abspath, caches)], moved=script.moved, **settings
        )
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._server = self.enter_context(socket.create_server(own.socket, family=socket.AF_UNIX))
        with self.log.open("wb") as log:
            self._shell = subprocess.Popen(
                re.sub(r"\bPYTHONPATH=", f"PYTHONPATH=${VARIABLE}_STARTUP:", script.command),
                shell=True,
                executable=shutil.which("bash"),
                cwd=script.folder,
                env=environment | {VARIABLE: json.dumps(own), "PWD": str(script.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C must not reach a script that would save a checkpoint.
            )
        self.callback(self._kill)

    def receive(self, ignoring: Collection[Connection] = (), n_steps: int = 1) -> tuple[Connection, Message] | None:
        """The next message of any of its processes, or None once the script has ended without an error."""
        deadline = time.monotonic() + n_steps * self._timeout_s
        while time.monotonic() < deadline:
            status = self._shell.poll()
            ready = wait([self._server, *(c for c in self._connections if c not in ignoring)], POLL_S)
            for source in ready:
                if not isinstance(source, Connection):
                    self._connections.append(Connection(self._server.accept()[0].detach()))
                elif message := self._read(source):
                    return source, message
            if status is not None and not ready:
                if status:
                    raise self._failure(f"failed with status {status}")
                return None
        raise self._failure(f"took no step for {self._timeout_s:g} s, which --timeout sets")

    def answer(self, connection: Connection, message: Message) -> None:
        with suppress(OSError):  # It has died, which the next call of `receive` reports.
            send(connection, message)

    def _read(self, connection: Connection) -> Message | None:
        try:
            message = receive(connection)
        except (EOFError, OSError):
            self._connections.remove(connection)
            connection.close()
            return None
        if message["kind"] == "refusal":
            raise Refused(f"{self.script.name} cannot be followed: {message['reason']}.")
        return message

    def _failure(self, what: str) -> Failed:
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - 20_000, 0))
            lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
        # A launcher's own traceback follows that of the script.
        errors = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception): ", line)]
        last = f" It says: {(errors or lines)[-1][:300]}" if lines else ""
        return Failed(self.script, f"{self.label} {what}. Its log is {self.log}.{last}")

    def _kill(self) -> None:
        self._shell.kill()
        cleaning.kill(self.folder)
        self._shell.wait()
        for connection in self._connections:
            connection.close()


def _environment(folder: Path, threads: int | None, *, in_float32: bool) -> dict[str, str]:
    (folder / "tmp").mkdir()
    defaults = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    defaults["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
    own = {
        f"{VARIABLE}_RUN": f"{folder}/",
        f"{VARIABLE}_STARTUP": str(STARTUP),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "TMPDIR": str(folder / "tmp"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }
    if in_float32:  # What is compiled with autocast turned off must never be served to a real run.
        own["TORCHINDUCTOR_CACHE_DIR"] = str(default_cache_dir() / "compiled-in-float32")
    return defaults | dict(os.environ) | QUIET_TRACKERS | own
