"""Run folders in a bucket: keeping a copy as a run goes on, and fetching a run or a checkpoint from one."""

import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Literal

from fastexp.runs.folder import RESULT_FILE, RunFolder
from fastexp.support.errors import InputError
from fastexp.support.files import digest_json, naming
from fastexp.support.terminal import log
from fastexp.support.urls import MOST_BYTES, REQUESTS_AT_ONCE, as_path, is_url

OWNER_FILE = ".mirror"
"""In the bucket, the token of the launch that may write there. In a folder, the tokens that it has had."""
CHECKPOINTS = "checkpoints"
LAST = f"{CHECKPOINTS}/last.pt"
RECORDS = ("run.yaml", RESULT_FILE, "steps.jsonl", "validation.jsonl", "train.log")
OF_CHECKPOINTS = re.compile(
    rf"{CHECKPOINTS}/(best|last|step-\d+)(\.pt|\.shards-[0-9a-f]{{8}}/(\.metadata|\w+\.distcp))"
)
LOOK_EVERY_S, RECORDS_EVERY_S, RETRY_AFTER_S = 0.2, 300, 30

Stamp = tuple[int, int, int]


@contextmanager
def mirroring(folder: RunFolder, url: str) -> Iterator[None]:
    """Copy the folder while the block runs, whenever it has a new checkpoint, and once more at the end."""
    mirror, stopped = _Mirror(folder, as_path(url)), threading.Event()
    mirror.copy()  # So that a mistake stops the run before it begins.

    def keep_up() -> None:
        while not stopped.wait(LOOK_EVERY_S):
            try:
                if mirror.is_behind():
                    mirror.copy()
            except (InputError, OSError) as error:
                log.warning(f"The mirror is falling behind, and will be tried again: {error}")
                stopped.wait(RETRY_AFTER_S)

    thread = threading.Thread(target=keep_up, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        try:
            mirror.copy()
        except InputError as error:
            raise InputError(f"The run is in {folder.path}, but its mirror is not up to date: {error}") from error


def check_owns(folder: RunFolder, url: str) -> None:
    """Refuse a URL that holds anything but a copy of this very folder."""
    target: Any = as_path(url)
    own = folder.path / OWNER_FILE
    tokens, theirs = own.read_text().split() if own.exists() else [], target / OWNER_FILE
    if not target.iterdir() or (theirs.is_file() and theirs.read_bytes().decode() in tokens):
        return
    if not theirs.is_file():
        raise InputError(f"trainer.mirror: {url} already holds other files. Choose another URL.")
    what = "a copy of this run that has gone on elsewhere" if tokens else "a run already"
    raise InputError(f"trainer.mirror: {url} holds {what}. Go on from it with resume={url}, or choose another URL.")


class _Mirror:
    def __init__(self, folder: RunFolder, url: Any) -> None:
        self._folder, self._url, self._token = folder, url, secrets.token_hex(16)
        self._sent: dict[str, Stamp] = {}
        self._copied_at = time.monotonic()
        with (folder.path / OWNER_FILE).open("a") as file:  # First, so that no kill leaves the folder without it.
            file.write(f"{self._token}\n")
        (url / OWNER_FILE).write_bytes(self._token.encode())

    def is_behind(self) -> bool:
        if time.monotonic() - self._copied_at > RECORDS_EVERY_S:
            return True
        return any(self._sent.get(name) != stamp for name, stamp in self._checkpoints().items())

    def copy(self) -> None:
        """Upload what has changed, in an order that leaves a run to resume from wherever it is cut off."""
        url = self._url.afresh()
        present = {path.relative_to(url).as_posix(): path for path in url.list_all()}
        if OWNER_FILE not in present or present[OWNER_FILE].read_bytes().decode() != self._token:
            raise InputError(f"{url} has been taken over by another copy of this run, or deleted.")
        with self._snapshot() as files, ThreadPoolExecutor(REQUESTS_AT_ONCE // 4) as pool:

            def send(name: str) -> None:
                file, stamp = files[name]
                is_there = ".shards-" in name and name in present and present[name].stat().st_size == stamp[0]
                if self._sent.get(name) != stamp and not is_there:
                    (url / name).upload(file, stamp[0])
                self._sent[name] = stamp

            has_ended = b'"status": "running"' not in files[RESULT_FILE][0].read()
            files[RESULT_FILE][0].seek(0)
            late = [name for name in files if name.endswith(".pt")] + [RESULT_FILE] * has_ended
            list(pool.map(send, files.keys() - {*late}))
            for name in sorted(late, key=lambda name: (name == RESULT_FILE, name == LAST)):
                send(name)
            for name in present.keys() - files.keys():
                if OF_CHECKPOINTS.fullmatch(name):
                    present[name].unlink()
        self._copied_at = time.monotonic()

    def _checkpoints(self) -> dict[str, Stamp]:
        stamps = {}
        for path in self._folder.path.glob(f"{CHECKPOINTS}/*.pt"):
            with suppress(FileNotFoundError):
                stamps[f"{CHECKPOINTS}/{path.name}"] = _stamp(path.stat())
        return {name: stamp for name, stamp in stamps.items() if OF_CHECKPOINTS.fullmatch(name)}

    @contextmanager
    def _snapshot(self) -> Iterator[dict[str, tuple[BinaryIO, Stamp]]]:
        """Yield open files that belong together. Training replaces files and never rewrites one, so these stay so."""
        root = self._folder.path
        while True:
            with ExitStack() as stack, suppress(_Overtaken):
                before, files = self._checkpoints(), dict[str, tuple[BinaryIO, Stamp]]()
                try:
                    shards = [x for whole in root.glob(f"{CHECKPOINTS}/*/.metadata") for x in whole.parent.iterdir()]
                    names = filter(OF_CHECKPOINTS.fullmatch, (path.relative_to(root).as_posix() for path in shards))
                    for name in (*before, *names, *(name for name in RECORDS if (root / name).exists())):
                        file = stack.enter_context((root / name).open("rb"))
                        files[name] = file, _stamp(os.fstat(file.fileno()))
                except FileNotFoundError:
                    raise _Overtaken from None
                if self._checkpoints() == before:
                    yield files
                    return


class _Overtaken(Exception):
    """A save has removed a file since it was listed."""


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


def fetch_run(url: str, folder: Path) -> None:
    """Download a mirrored run into a folder that is empty or does not exist."""
    source: Any = as_path(url)
    present = {path.relative_to(source).as_posix(): path for path in source.list_all()}
    if "run.yaml" not in present:
        hint = " It holds a sweep: name one of its jobs." if any(x.endswith("/run.yaml") for x in present) else ""
        raise InputError(f"resume: {url} holds no run, as it has no run.yaml.{hint}")
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"resume: {folder} is not empty. Choose another hydra.run.dir, or resume that folder itself.")
    log.info(f"Fetching {url} into {folder}")
    is_wanted = {name: name in (*RECORDS, OWNER_FILE) or OF_CHECKPOINTS.fullmatch(name) for name in present}
    _download({name: path for name, path in present.items() if is_wanted[name]}, folder)
    with (folder / OWNER_FILE).open("a") as file:
        file.write("\n")


def local_checkpoint(run: str | Path, which: Literal["best", "last"], cache_dir: Path) -> Path:
    """Return a checkpoint file, or that one of a run. One at a URL is fetched into the cache, once for each version."""
    source: Any = as_path(run)
    file = source if source.is_file() else RunFolder(source).checkpoint_file(which)
    if not is_url(file) or not file.is_file():
        return file
    files = {file.name: file}
    with suppress(InputError):  # One object may be readable where listing is not allowed.
        shards = file.parent.glob(f"{file.stem}.shards-*/*")
        files |= {path.relative_to(file.parent).as_posix(): path for path in shards}
    folder = cache_dir / CHECKPOINTS / digest_json(sorted(path.stat() for path in files.values()))
    if not folder.exists():
        _download(files, folder)
    return folder / str(file.name)


def _download(files: Mapping[str, Any], folder: Path) -> None:
    """Make the folder appear with all the files, as they were listed, or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".fetching-", dir=folder.parent) as scratch:
        whole = Path(scratch, "whole")

        def fetch(name: str) -> None:
            (whole / name).parent.mkdir(parents=True, exist_ok=True)
            with files[name].open("rb") as source, naming(folder), (whole / name).open("wb") as target:
                shutil.copyfileobj(source, target, MOST_BYTES)

        with ThreadPoolExecutor(REQUESTS_AT_ONCE // 2) as pool:
            list(pool.map(fetch, files))
            for path, now in zip(files.values(), pool.map(lambda x: x.afresh().stat(), files.values()), strict=True):
                if now != path.stat():
                    raise InputError(f"{path} has changed while it was being fetched. Is its run still going on?")
        try:
            if folder.exists() and not any(folder.iterdir()):  # It may be the current one, and so must stay.
                for path in sorted(whole.iterdir(), key=lambda path: path.name == "run.yaml"):
                    shutil.move(path, folder)
            else:
                whole.rename(folder)
        except OSError:
            if not all((folder / name).exists() for name in files):  # Or another rank or job was quicker.
                raise
