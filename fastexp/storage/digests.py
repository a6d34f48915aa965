"""Content hashes of raw files, cached so that a large file is read as rarely as possible."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, digest_file, digest_json
from fastexp.support.urls import is_url

REMEMBER_FROM_BYTES = 1 << 24
REMEMBER_FROM_FILES = 32
SKETCH_BYTES = 1 << 16
CLOCK_GRAIN_NS = 2_000_000_000  # A file written this recently could change again without its timestamps changing.


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int  # ctime, which unlike mtime cannot be set back
    inode: int
    device: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev)


class Digests:
    """Hashes files. As in git, a large file's digest is cached on disk until its size, timestamps or inode change.

    Cached digests are filed under the file's `sketch`. A file with an unknown sketch must be new, so its parser can
    hash it while reading (see `reading`), which saves a separate pass. An object in a bucket, of any size, is known by
    its size and version.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._started_ns = folder, time.time_ns()
        self.seen: dict[Path, tuple[Stamp, str]] = {}

    def of(self, path: Path) -> str:
        return self.if_known(path) or self._read(path)

    def if_known(self, path: Path) -> str | None:
        """Return the digest, or None if the file is large and no file with its sketch has been hashed before."""
        if path in self.seen:
            return self.seen[path][1]
        stamp = Stamp.of(path)
        if is_url(path):
            with suppress(FileNotFoundError):
                self.seen[path] = stamp, self._note(path, stamp).read_text()
            return self.seen[path][1] if path in self.seen else None
        if stamp.size >= REMEMBER_FROM_BYTES:
            note = self._note(path, stamp)
            if not note.parent.exists():
                return None
            with suppress(FileNotFoundError):
                self.seen[path] = stamp, note.read_text()
                return self.seen[path][1]
        return self._read(path)

    def are_known(self, paths: Sequence[Path]) -> bool:
        """Return whether `if_known` has every digest. Many files, however small, share one cache entry."""
        self._recall(paths)
        return all(map(self.if_known, paths))

    def of_all(self, paths: Sequence[Path]) -> list[str]:
        self._recall(paths)
        digests = list(map(self.of, paths))
        stamps = [self.seen[path][0] for path in paths]
        if len(paths) >= REMEMBER_FROM_FILES and not (note := self._joint_note(stamps)).exists():
            _remember(note, "\n".join(digests), stamps, self._started_ns)
        return digests

    @contextmanager
    def reading(self, path: Path) -> Iterator[xxhash.xxh3_128]:
        """Yield a hasher for a caller that reads the whole file anyway, and record its digest afterwards."""
        stamp, started_ns, hasher = Stamp.of(path), time.time_ns(), xxhash.xxh3_128()
        yield hasher
        self._keep(path, stamp, started_ns, hasher.hexdigest())

    def check_unchanged(self) -> None:
        listed: dict[Path, Any] = {}  # A bucket is asked anew, and where it can be for a folder at a time.
        for path, (stamp, _) in self.seen.items():
            if is_url(path) and path.parent not in listed:
                listed[path.parent] = path.parent.afresh()  # type: ignore[attr-defined]
            _check_unchanged(listed[path.parent] / path.name if is_url(path) else path, stamp)

    @staticmethod
    def sketch(path: Path) -> str:
        """Return a cheap hash of the file's size and its first and last 64 KiB."""
        with path.open("rb") as file:
            head, size = file.read(SKETCH_BYTES), file.seek(0, 2)
            file.seek(max(size - SKETCH_BYTES, 0))
            return xxhash.xxh3_64_hexdigest(head + file.read(), seed=size)

    def _note(self, path: Path, stamp: Stamp) -> Path:
        return self.folder / ("urls" if is_url(path) else self.sketch(path)) / digest_json(stamp)

    def _recall(self, paths: Sequence[Path]) -> None:
        if len(paths) >= REMEMBER_FROM_FILES and not all(path in self.seen for path in paths):
            stamps = list(map(Stamp.of, paths))
            with suppress(FileNotFoundError):
                digests = self._joint_note(stamps).read_text().split()
                self.seen.update(zip(paths, zip(stamps, digests, strict=True), strict=True))

    def _joint_note(self, stamps: list[Stamp]) -> Path:
        return self.folder / "joint" / digest_json(stamps)

    def _read(self, path: Path) -> str:
        stamp, started_ns = Stamp.of(path), time.time_ns()
        self._keep(path, stamp, started_ns, digest := digest_file(path))
        return digest

    def _keep(self, path: Path, stamp: Stamp, started_ns: int, digest: str) -> None:
        _check_unchanged(path, stamp)
        self.seen[path] = stamp, digest
        if stamp.size >= REMEMBER_FROM_BYTES or is_url(path):
            _remember(self._note(path, stamp), digest, [stamp], started_ns)


def _remember(note: Path, text: str, stamps: list[Stamp], started_ns: int) -> None:
    with suppress(OSError):  # A read-only cache still serves its stores.
        note.parent.mkdir(parents=True, exist_ok=True)
        if all(started_ns - max(stamp.modified_ns, stamp.changed_ns) > CLOCK_GRAIN_NS for stamp in stamps):
            with atomic_write(note) as file:
                file.write(text.encode())


def _check_unchanged(path: Path, stamp: Stamp) -> None:
    if Stamp.of(path) != stamp:
        raise InputError(f"{path} changed while it was being read. Run again once it is complete.")
