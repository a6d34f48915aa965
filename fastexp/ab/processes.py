"""Running a script with a recorder in it, in the working tree or a git revision, and reading its records."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from fastexp.ab import keeper
from fastexp.ab.recorder.settings import RECORDS_SUFFIX, SETTINGS_FILE, VARIABLE, RecorderSettings
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write
from fastexp.support.machine import WAIT_POLICY, default_cache_dir
from fastexp.support.outputs import refuse_foreign, refuse_url, replacing
from fastexp.support.secrets import masked, secrets_in
from fastexp.support.terminal import log

STARTUP = Path(__file__).parent / "startup"
OUTPUT_FILE = "output.log"
POLL_S = 0.02
QUIET_TRACKERS = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "CLEARML_OFFLINE_MODE": "1",
}
CLEANER = 'cat; sleep 1; chmod -R u+rwX "$0"; rm -rf "$0"'
MIRRORED_ENTRIES, MIRRORED_BYTES = 5000, 1 << 20
Record = dict[str, Any]


class Script(NamedTuple):
    name: str
    command: str
    """For the shell."""
    folder: Path
    revision: str | None = None
    moved: tuple[str, str] | None = None
    """The working tree, and the revision's checkout."""


class Workspace(NamedTuple):
    scratch: Path
    logs: Path
    timeout_s: float
    """How long a run may stay silent."""
    protection: str
    """overlay, landlock or none."""
    is_crowded: bool = False
    """Whether other programs were using the cores at the start."""

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="", dir=self.scratch))


class Failed(Exception):
    """A run crashed or hung. The message says which, and where its log is."""

    def __init__(self, script: Script, message: str) -> None:
        super().__init__(message)
        self.script = script


class Refused(Exception):
    """There can be no verdict. The message says why."""


def output_folder(given: Path | None, command: str) -> Path:
    refuse_url("--output", given)
    if os.name != "posix":
        raise InputError(f"fastexp {command} needs Linux or macOS. On Windows, use WSL.")
    if given:
        return given.resolve()
    Path("outputs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime(f"{command}-%Y-%m-%d-%H-%M-%S-"), dir="outputs")).resolve()


@contextmanager
def workspace(logs: Path, timeout_s: float, *, allows_writes: bool = False) -> Iterator[Workspace]:
    refuse_url("FASTEXP_CACHE_DIR", default_cache_dir())
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ab-", ignore_cleanup_errors=True) as name:
        space = Workspace(Path(name).resolve(), logs, timeout_s, "none")
        # Landlock can only deny, which stops many scripts. So it is not used where writes are allowed.
        kinds = ("overlay",) if allows_writes else ("overlay", "landlock")
        protection = next((kind for kind in kinds if _can_protect(kind, space.new_folder())), "none")
        if protection == "none" and not allows_writes:
            raise InputError(
                "Your files cannot be protected from the scripts here: that needs Linux with user namespaces, or with "
                "Landlock. Run in a copy of the project, and pass --allow-writes."
            )
        if protection == "none":
            log.warning("The scripts really write their files. A checkpoint that they save in a check is worthless.")
        # If this process is killed, the pipe closes and the shell removes the folder.
        with subprocess.Popen(["sh", "-c", CLEANER, name], stdin=subprocess.PIPE, start_new_session=True) as cleaner:
            try:
                yield space._replace(protection=protection)
            finally:
                os.killpg(cleaner.pid, signal.SIGKILL)


def _can_protect(kind: str, folder: Path) -> bool:
    line = [sys.executable, "-P", keeper.__file__, kind, "true", str(folder)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as trial:
        return trial.wait() == 0


class Running(ExitStack):
    """One run of a script, with all its ranks. Leaving the block kills it. `label` names it and its log."""

    def __init__(self, script: Script, label: str, space: Workspace, settings: RecorderSettings) -> None:
        super().__init__()
        self.script, self.label, self._space = script, label, space
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="", dir=space.scratch)))
        self.log = space.logs / f"{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')}.log"
        self._files: dict[Path, IO[bytes]] = {}
        # Compiled code is kept between runs, but apart from the user's own, since it may hold the recorder's patches.
        compiled = default_cache_dir().resolve() / "compiled-by-ab" / settings.mode.draws
        compiled.mkdir(parents=True, exist_ok=True)
        here, environment = script.folder, _environment(self.folder, compiled)
        if space.is_crowded and not (settings.n_ticks or settings.profile):
            environment[WAIT_POLICY] = "PASSIVE"
        if space.protection == "landlock":
            here = _mirror(here, self.folder / "cwd")
            environment["TMPDIR"] = tempfile.mkdtemp(prefix="", dir=self.folder)
        self.cwd = here
        (self.folder / SETTINGS_FILE).write_text(json.dumps(settings._replace(moved=script.moved)))
        command = re.sub(r"\bPYTHONPATH=", f"PYTHONPATH=${VARIABLE}_STARTUP:", script.command)
        writable = map(str, filter(None, [self.folder, compiled, settings.saves_weights]))
        refuse_foreign([self.log])
        self.callback(self._keep_log)
        with (self.folder / OUTPUT_FILE).open("wb") as output:
            self.keeper = self.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", keeper.__file__, space.protection, _with_recorder(command), *writable],
                    cwd=here,
                    env=environment | {"PWD": str(here)},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # Ctrl-C must not reach a script that would save a checkpoint.
                )
            )

    def _keep_log(self) -> None:
        """Copy what the script has printed, without the secrets of its command and its environment."""
        output = (self.folder / OUTPUT_FILE).open(encoding="utf-8", errors="replace", newline="")
        with output, replacing(self.log), atomic_write(self.log, follow_link=False) as log_file:
            while lines := output.readlines(1 << 20):
                log_file.write(self._masked("".join(lines)).encode())

    def _masked(self, text: str) -> str:
        return masked(text, secrets_in(self.script.command))

    def records(self, n_steps: float = 1) -> Iterator[tuple[int, Record]]:
        """Yield each record with its rank, until the script has ended without an error."""
        # One may take `n_steps` steps to come.
        deadline = time.monotonic() + n_steps * self._space.timeout_s
        while time.monotonic() < deadline:
            status = self.keeper.poll()
            for rank, record in self._read():
                if "refusal" in record:
                    raise Refused(f"{self.script.name} cannot be followed: {record['refusal']}.")
                if "crash" in record:
                    raise self.failure("failed", record["crash"])
                yield rank, record
                deadline = time.monotonic() + n_steps * self._space.timeout_s
            if status in (0, 128 + signal.SIGPIPE):  # As `yes | python train.py` ends.
                return
            if status is not None:
                raise self.failure(f"failed with status {status}")
            time.sleep(POLL_S)
        raise self.failure(f"took no step for {self._space.timeout_s:g} s, which --timeout sets")

    def failure(self, what: str, error: str = "") -> Failed:
        with (self.folder / OUTPUT_FILE).open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 20_000, 0))
            lines = [line.strip() for line in output.read().decode(errors="replace").splitlines() if line.strip()]
        # A launcher's own traceback follows that of the script.
        errors = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception): ", line)]
        said = " ".join(self._masked(error or "".join((errors or lines)[-1:])).split())[:300]
        if self._space.protection != "none" and re.search("Permission denied|Read-only file system", said):
            said += ". Your files are protected: let it write to a new folder below the current one"
        return Failed(self.script, f"{self.label} {what}. Its log is {self.log}.{f' It says: {said}' if said else ''}")

    def _read(self) -> Iterator[tuple[int, Record]]:
        for path in self.folder.glob(f"*{RECORDS_SUFFIX}"):
            file = self._files.get(path) or self._files.setdefault(path, self.enter_context(path.open("rb")))
            while (line := file.readline()).endswith(b"\n"):
                yield int(path.stem), json.loads(line)
            file.seek(-len(line), os.SEEK_CUR)  # The rest of it is still being written.


def _with_recorder(command: str) -> str:
    return f'export PYTHONPATH="${VARIABLE}_STARTUP${{PYTHONPATH:+:$PYTHONPATH}}"\n{command}'


def _environment(folder: Path, compiled: Path) -> dict[str, str]:
    own = {
        VARIABLE: str(folder),
        f"{VARIABLE}_STARTUP": str(STARTUP),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "TORCHINDUCTOR_CACHE_DIR": str(compiled),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
    }
    return {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"} | dict(os.environ) | QUIET_TRACKERS | own


def _mirror(source: Path, target: Path) -> Path:
    """Return a stand-in for a folder that may not be written to: its small files are copied, and the rest is linked."""
    waiting, n_entries = [(source, target)], 0
    for folder, copy in waiting:
        copy.mkdir()
        for path in folder.iterdir():
            n_entries += 1
            is_copied = n_entries < MIRRORED_ENTRIES and not path.is_symlink() and os.access(path, os.R_OK)
            if is_copied and path.is_dir() and not (path / "pyvenv.cfg").exists() and not target.is_relative_to(path):
                waiting.append((path, copy / path.name))
            elif is_copied and path.is_file() and path.stat().st_size < MIRRORED_BYTES:
                shutil.copy2(path, copy)
            else:
                (copy / path.name).symlink_to(path)
    return target


# Checking git revisions out beside the working tree, which stays as it is.

SUBMODULE_MODE = "160000"


def checked_out(name: str, command: str, revision: str, space: Workspace) -> Script:
    # What git does not track, such as data and environments, is linked into the checkout. So are submodules.
    here = Path.cwd().resolve()
    tree = Path(_git(here, "rev-parse", "--show-toplevel").strip())
    commit = _git(tree, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", about=revision).strip()
    checkout = space.new_folder() / tree.name
    _git(tree, "clone", "--quiet", "--shared", "--no-checkout", ".", str(checkout))
    _git(checkout, "checkout", "--quiet", "--detach", commit)

    for entry in _git(checkout, "ls-files", "--stage", "-z").split("\0"):
        if entry.startswith(SUBMODULE_MODE):
            fields, path = entry.split("\t", 1)
            if (
                not (tree / path / ".git").exists()
                or _git(tree / path, "rev-parse", "HEAD").strip() != fields.split()[1]
            ):
                raise InputError(f"{revision} needs another commit of the submodule {path} than the working tree has.")
            (checkout / path).rmdir()
            (checkout / path).symlink_to(tree / path)
    for path in filter(None, _git(tree, "ls-files", "--others", "--directory", "-z").split("\0")):
        _link(tree / path, checkout / path)
    folder = checkout / here.relative_to(tree)
    folder.mkdir(parents=True, exist_ok=True)
    return Script(name, command, folder, f"{revision} ({commit[:10]})", (str(tree), str(checkout)))


def _link(source: Path, place: Path) -> None:
    if source.name == "__pycache__":
        return
    if not os.path.lexists(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(source)
    elif source.is_dir() and place.is_dir() and not place.is_symlink():  # The revision tracks a part of it.
        for child in source.iterdir():
            _link(child, place / child.name)


def _git(folder: Path, *arguments: str, about: str = "") -> str:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    if done.returncode:
        problem = f"git knows no revision {about}" if about else f"git {arguments[0]} failed in {folder}"
        raise InputError(f"{problem}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
