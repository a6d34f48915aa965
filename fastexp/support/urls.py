"""Objects in a bucket, through fsspec, and members of tar files, with the methods of `Path` that readers use."""

import io
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, lru_cache, total_ordering
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, cast

import xxhash

from fastexp.support.errors import InputError, needing_extra
from fastexp.support.files import atomic_write, digest_json

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime", "created")
FIRST_BYTES, MOST_BYTES = 1 << 18, 1 << 23
"""A request takes the first, and twice as much each time that a file is read on, up to the second."""
PROBES_BEFORE_LISTING = 16
REQUESTS_AT_ONCE = 16
NO_DEVICE = -1


_kept_in: ContextVar[Path | None] = ContextVar("kept_in", default=None)


@contextmanager
def keeping_reads(folder: Path) -> Iterator[None]:
    """Keep what this thread reads of objects in the block, so that reading it again needs no request."""
    token = _kept_in.set(folder)
    try:
        yield
    finally:
        _kept_in.reset(token)


def is_url(path: object) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and "://" in path)


def as_path(path: str | Path) -> Path:
    """Return a local path, or a `Url` that stands in for one."""
    if not isinstance(path, str):
        return path if is_url(path) else Path(path).expanduser()
    if not is_url(path):
        return Path(path).expanduser()
    scheme, _, rest = str(path).partition("://")
    if scheme == "file":
        return Path(rest)
    if "@" in rest.partition("/")[0] or (scheme.startswith("http") and "?" in rest) or "::" in scheme:
        raise InputError(
            f"A {scheme}:// URL must be plain, without a password, a signature or a chain, since it is recorded. "
            "Leave credentials where the provider's own tools look for them."
        )
    return cast(Path, Url(scheme, PurePosixPath("/", rest), Snapshot()))


def is_same_file(local: Path, other: Path) -> bool:
    return not is_url(other) and local.exists() and local.samefile(other)


def for_library(path: Path) -> Any:
    """Return a context that gives a library the path, or an open file where there is no path to give."""
    return nullcontext(path) if isinstance(path, Path) else path.open("rb")


@cache
def _filesystem(scheme: str, pid: int) -> Any:
    # One for each process, since a client that was made before a fork hangs after it.
    import fsspec

    if scheme not in fsspec.available_protocols():
        raise InputError(f"{scheme}:// is no kind of URL that fsspec knows.")
    with needing_extra(EXTRAS[scheme], f"{scheme}://") if scheme in EXTRAS else nullcontext():
        return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False)


class Status(NamedTuple):
    """As `os.stat_result`. An object has no times that can be trusted, and its name and version serve as its inode."""

    st_size: int
    st_ino: int
    st_dev: int = NO_DEVICE
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0


@dataclass
class Snapshot:
    """What has been listed, shared by all paths that derive from one URL. A folder's status is None."""

    folders: dict[PurePosixPath, dict[str, Status | None]] = field(default_factory=dict)
    probed: dict[PurePosixPath, Status | bool] = field(default_factory=dict)
    n_probes: Counter[PurePosixPath] = field(default_factory=Counter)


@total_ordering
class Url:
    def __init__(self, scheme: str, key: PurePosixPath, snapshot: Snapshot) -> None:
        self._scheme, self._key, self.snapshot = scheme, key, snapshot

    def __str__(self) -> str:
        return f"{self._scheme}:/{self._key}"

    __repr__ = as_posix = __str__

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and (self._scheme, self._key) == (other._scheme, other._key)

    def __lt__(self, other: "Url") -> bool:
        return self._key < other._key

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the whole listing, which would travel with every task.
        known = self._known()
        return Url, (self._scheme, self._key, Snapshot(probed={} if known is None else {self._key: known}))

    def __getattr__(self, name: str) -> Any:
        if name not in ("name", "stem", "suffix", "suffixes", "parts"):
            raise AttributeError(f"{name} needs a local path, not a URL.")
        return getattr(self._key, name)

    def __truediv__(self, name: object) -> "Url":
        # A table may name its files by their whole URLs, but only in its own bucket.
        bucket = PurePosixPath(*self._key.parts[:2])
        if str(name).startswith(f"{self._scheme}:/{bucket}/"):
            return self._at(bucket) / str(name).split("/", 3)[3]
        inside = posixpath.normpath(f"/{'/'.join(self._key.parts[2:])}/{name}").lstrip("/")
        return self._at(bucket / inside)

    def _at(self, key: PurePosixPath) -> "Url":
        return Url(self._scheme, key, self.snapshot)

    @property
    def parent(self) -> "Url":
        return self._at(self._key.parent) if len(self._key.parts) > 2 else self

    @property
    def parents(self) -> list["Url"]:
        return list(map(self._at, self._key.parents[:-1]))

    def with_name(self, name: str) -> "Url":
        return self._at(self._key.with_name(name))

    def with_suffix(self, suffix: str) -> "Url":
        return self._at(self._key.with_suffix(suffix))

    def relative_to(self, other: "Url") -> PurePosixPath:
        return self._key.relative_to(other._key)

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, Url) and self._key.is_relative_to(other._key)

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def afresh(self) -> "Url":
        """Return it without what has been listed so far."""
        return Url(self._scheme, self._key, Snapshot())

    # Looking.

    def exists(self) -> bool:
        return self._status() is not False

    def is_dir(self) -> bool:
        return self._status() is True

    def is_file(self) -> bool:
        return isinstance(self._status(), Status)

    def stat(self) -> Status:
        status = self._status()
        if status is False:
            raise InputError(f"{self} does not exist.")
        return Status(0, 0) if status is True else status

    def iterdir(self) -> list["Url"]:
        if self._key not in self.snapshot.folders:
            self._list(deep=False)
        return [self._at(self._key / name) for name in sorted(self.snapshot.folders[self._key])]

    def glob(self, pattern: str) -> list["Url"]:
        first, _, rest = pattern.partition("/")
        found = [path for path in self.iterdir() if fnmatchcase(path.name, first)] if self.is_dir() else []
        return [inner for path in found for inner in path.glob(rest)] if rest else found

    def list_all(self) -> list["Url"]:
        """Return the objects below it. One listing takes in every folder, at a request for each thousand objects."""
        return self._list(deep=True)

    def _known(self) -> Status | bool | None:
        """Return an object's status, True for a folder, False for nothing, and None if that has to be asked."""
        folders, key = self.snapshot.folders, self._key
        if key.parent in folders:
            status = folders[key.parent].get(key.name, False)
            return True if status is None else status
        for above in key.parents:
            if above.name and above.parent in folders and folders[above.parent].get(above.name, False) is not None:
                return False  # That is absent, or no folder.
        return self.snapshot.probed.get(key)

    def _status(self) -> Status | bool:
        known = self._known()
        if known is not None:
            return known
        self.snapshot.n_probes[self._key.parent] += 1
        if self.snapshot.n_probes[self._key.parent] == PROBES_BEFORE_LISTING:
            with suppress(InputError):  # Objects may be readable where listing is not allowed.
                self.parent._list(deep=False)
                return self._status()
        known = False
        with self._asking() as fs, suppress(FileNotFoundError):
            info = fs.info(str(self))
            known = info["type"] == "directory" or self._status_of(info)
        self.snapshot.probed[self._key] = known
        return known

    def _list(self, *, deep: bool) -> list["Url"]:
        folders: dict[PurePosixPath, dict[str, Status | None]] = {self._key: {}}
        infos, objects = list[dict[str, Any]](), []
        with self._asking() as fs, suppress(FileNotFoundError):
            prefix = fs._strip_protocol(str(self)).rstrip("/")
            infos = list(fs.find(str(self), detail=True).values()) if deep else fs.ls(str(self), detail=True)
        for info in infos:
            name = info["name"].removeprefix(prefix)
            if name.strip("/") and name.startswith("/") and ".." not in name.split("/"):
                path = self._at(self._key / name.strip("/"))
                for above in path._key.parents[: name.strip("/").count("/")]:
                    folders.setdefault(above.parent, {})[above.name] = None
                is_folder = info["type"] == "directory" or name.endswith("/")  # A console marks an empty one so.
                folders.setdefault(path._key.parent, {}).setdefault(
                    path.name, None if is_folder else path._status_of(info)
                )
                objects += [] if is_folder else [path]
        self.snapshot.folders |= folders
        return objects

    def _status_of(self, info: dict[str, Any]) -> Status:
        if info.get("size") is None:
            raise InputError(f"{self} does not state its size, so it cannot be read in parts.")
        version = next(
            (info[key] for key in VERSION_KEYS if info.get(key)), os.urandom(8).hex()
        )  # Else never known again.
        return Status(info["size"], xxhash.xxh3_128_intdigest(f"{self} {version}".encode()))

    # Reading and writing.

    def open(self, mode: str = "rb") -> BinaryIO:
        assert mode == "rb", "Input is never written to."
        return io.BufferedReader(_Ranges(self, 0, self.stat().st_size), 1 << 16)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_range(self, start: int, stop: int) -> bytes:
        folder = _kept_in.get()
        if folder is None:
            return _recent(self, self.stat(), start, stop) if stop - start <= FIRST_BYTES else self.fetch(start, stop)
        kept = folder / digest_json([self.stat(), start, stop])
        with suppress(OSError):
            return kept.read_bytes()
        content = self.fetch(start, stop)
        with suppress(OSError), atomic_write(kept) as file:
            file.write(content)
        return content

    def fetch(self, start: int, stop: int) -> bytes:
        with self._asking() as fs:
            content: bytes = fs.cat_file(str(self), start=start, end=stop)
        if len(content) != stop - start:
            raise InputError(f"{self} is shorter than it was listed, so it has changed while it was being read.")
        return content

    def upload(self, source: BinaryIO, n_bytes: int) -> None:
        """Replace the object with so many bytes of the source, all at once or not at all."""
        with self._asking() as fs:
            if n_bytes <= MOST_BYTES * 8:
                fs.pipe_file(str(self), source.read(n_bytes))
                return
            file = fs.open(str(self), "wb")
            try:
                for start in range(0, n_bytes, MOST_BYTES):
                    file.write(source.read(min(MOST_BYTES, n_bytes - start)))
            except BaseException:  # Closing would publish what there is so far.
                file.closed = True
                file.discard()
                raise
            file.close()

    def write_bytes(self, content: bytes) -> None:
        self.upload(io.BytesIO(content), len(content))

    def unlink(self) -> None:
        with self._asking() as fs, suppress(FileNotFoundError):
            fs.rm_file(str(self))

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        """Yield the driver. It retries what its provider says may be retried, so any error is final."""
        try:
            yield _filesystem(self._scheme, os.getpid())
        except (InputError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise InputError(f"{self} does not exist, or its bucket does not.") from error
        except PermissionError as error:
            raise InputError(f"Access to {self} is denied ({error}). Check the credentials and the policy.") from error
        except Exception as error:  # The drivers share no base class for their errors.
            raise InputError(f"{self} cannot be reached: {str(error.__cause__ or error)[:200]}") from error


@lru_cache(maxsize=128)
def _recent(url: Url, status: Status, start: int, stop: int) -> bytes:
    """A reader may open one small file several times over."""
    return url.fetch(start, stop)


@dataclass(frozen=True)
class TarMember:
    """A file inside a tar file, which is read in place."""

    archive: Path
    member: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.archive}/{self.member}"

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.member).suffix

    def exists(self) -> bool:
        return True

    is_file = exists

    def stat(self) -> Status:
        return Status(self.size, self.offset)

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BufferedReader(_Ranges(self.archive, self.offset, self.size), 1 << 16)


class _Ranges(io.RawIOBase):
    """`size` bytes of a file, from `offset` on, read by ranges."""

    def __init__(self, source: Any, offset: int, size: int) -> None:
        self._source, self._offset, self._size = source, offset, size
        self._position = self._start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        position, end = self._position, self._start + len(self._held)
        if position >= self._size:
            return 0
        if not self._start <= position < end:
            goes_on = position == end
            self._start = position if goes_on else position - position % FIRST_BYTES
            n_bytes = max(2 * len(self._held) * goes_on, FIRST_BYTES, position - self._start + len(buffer))
            self._held = self._read(self._start, min(self._start + min(n_bytes, MOST_BYTES), self._size))
        part = memoryview(self._held)[position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _read(self, start: int, stop: int) -> bytes:
        if isinstance(self._source, Url):
            return self._source.read_range(self._offset + start, self._offset + stop)
        with self._source.open("rb") as file:
            file.seek(self._offset + start)
            content: bytes = file.read(stop - start)
        if len(content) < stop - start:
            raise InputError(f"{self._source} was cut short while it was being read.")
        return content
