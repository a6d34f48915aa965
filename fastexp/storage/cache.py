"""Listing and removing cache entries. Users may keep other files there, so only fastexp's own names are touched."""

import re
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from fastexp.storage.bucket import BLOCK_NAME
from fastexp.storage.store import BLOCKS, read_manifest
from fastexp.support.config_keys import flatten
from fastexp.support.errors import InputError
from fastexp.support.files import naming
from fastexp.support.terminal import waiting_for

# Creating a folder atomically and only once, even when several jobs want it at the same time.


def lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def create_once(path: Path, fill: Callable[[Path], None]) -> bool:
    """Have `fill` write a temporary folder and rename it, unless `path` exists. Return whether this call made it."""
    if path.exists():
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
    with waiting_for(lock_of(path), f"another job to finish {path}"):
        if path.exists():
            return False
        shutil.rmtree(partial, ignore_errors=True)  # A killed job may have left one.
        try:
            partial.mkdir()
            with naming(path):
                fill(partial)
            partial.rename(path)
            return True
        finally:
            shutil.rmtree(partial, ignore_errors=True)


STORES, DEMO, PARSED, UNFINISHED, DIGESTS = "stores", "demo", "parsed", "unfinished", "digests"
STORE_NAME = re.compile(
    r"(?P<partial>\.)?(?P<whole>(?P<short>[\w-]+-[0-9a-f]{8})[0-9a-f]{24}\.zarr)(?(partial)\.partial)"
)
BY_PRODUCTS = {
    PARSED: (r"\.?[0-9a-f]{16,32}\.(rows|json|partial)", "parsed click logs, which make preparing them again quicker"),
    UNFINISHED: (r"[0-9a-f]{32}", "features of an extraction that was stopped"),
    BLOCKS: (BLOCK_NAME, "parts of stores in buckets"),
    "checkpoints": (r"[0-9a-f]{32}", "checkpoints from buckets"),
    DEMO: (r"\w+-[0-9a-f]{16}", "synthetic demo data"),
}
_held: dict[Path, weakref.finalize] = {}  # type: ignore[type-arg]
"""The locks that this process has taken with `hold`."""


class Entry(NamedTuple):
    name: str
    path: Path
    members: tuple[Path, ...]
    locks: tuple[Path, ...]  # A job that is writing or reading the entry holds one of these.
    about: str
    n_bytes: int
    made: float


def list_cache(cache_dir: Path) -> list[Entry]:
    """Return the stores, largest first, and then the intermediate files."""
    cache_dir, stores, others = cache_dir.resolve(), [], []
    found = {path: named for path in (cache_dir / STORES).glob("*") if (named := STORE_NAME.fullmatch(path.name))}
    described = {path: ("unfinished", {}) if named["partial"] else _describe(path) for path, named in found.items()}
    for path, named in found.items():
        about, settings = described[path]
        alike = [other for text, other in described.values() if text == about]
        own = [f"{key}={value}" for key, value in settings.items() if any(other.get(key) != value for other in alike)]
        locks = [lock_of(path.with_name(named["whole"])), *path.parent.glob(f".{path.name}.user-*")]
        stores.append(_entry(named["short"], path, [path], locks, "; ".join([about, *own])))
    for name, (pattern, about) in BY_PRODUCTS.items():
        folder = cache_dir / name
        if members := [path for path in folder.glob("*") if re.fullmatch(pattern, path.name)]:
            others.append(_entry(name, folder, members, [*folder.glob(".*lock"), *folder.glob("*/.lock")], about))
    return sorted(stores, key=lambda entry: -entry.n_bytes) + [entry for entry in others if entry.n_bytes]


def hold(store: Path, user: object) -> None:
    """Keep other processes from removing a store of a cache while `user` lives. Each user takes a free lock."""
    store = store.resolve()
    if isinstance(store, Path) and store.parent.name == STORES and STORE_NAME.fullmatch(store.name):
        with suppress(OSError):  # Nothing can be removed from a read-only cache either.
            for number in count():
                with suppress(Timeout):
                    lock = FileLock(store.with_name(f".{store.name}.user-{number}"), thread_local=False)
                    lock.acquire(blocking=False)
                    _held[Path(lock.lock_file)] = weakref.finalize(user, lock.release)
                    return


def remove(entry: Entry) -> bool:
    """Return False, and remove nothing, if a running job is making or using it."""
    with ExitStack() as held:
        try:
            for lock in entry.locks:
                if lock not in _held or not _held[lock].alive:
                    held.enter_context(FileLock(lock, blocking=False))
        except Timeout:
            return False
        for path in entry.members:
            if path.is_symlink() or path.is_file():
                path.unlink()
            elif path.name.startswith(".") or path.parent.name == UNFINISHED:
                shutil.rmtree(path)
            else:  # Rename first, so that an interrupted removal never leaves a partial store under the real name.
                shutil.rmtree(partial_of(path), ignore_errors=True)
                shutil.rmtree(path.rename(partial_of(path)))
    return True


def _entry(name: str, path: Path, members: list[Path], locks: list[Path], about: str) -> Entry:
    n_bytes, made = 0, 0.0
    for file in (file for member in members for file in (member, *member.rglob("*"))):
        with suppress(FileNotFoundError):  # A running job may have renamed it.
            n_bytes, made = n_bytes + file.stat().st_size * file.is_file(), max(made, file.stat().st_mtime)
    return Entry(name, path, tuple(members), tuple(locks), about, n_bytes, made)


def _describe(store: Path) -> tuple[str, dict[str, Any]]:
    """Return a store's description, and its settings, which distinguish it from other stores of the same files."""
    try:
        manifest = read_manifest(store)
    except InputError as error:
        return str(error).replace(str(store), "It"), {}
    if "made_from" not in manifest:
        return "It is no dataset's store", {}
    sizes = ", ".join(f"{size:,} {split}" for split, size in manifest["splits"].items())
    return f"{sizes}; from {manifest['made_from'] or 'demo data'}", flatten(manifest["settings"])
