"""Files that appear whole or not at all, strict JSON, and digests."""

import errno
import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from fastexp.support.errors import InputError

MAX_DIGESTED_BYTES = 1 << 28


@contextmanager
def naming(path: Path) -> Iterator[None]:
    # A write that finds the disk full does not say where it went.
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = str(path)
        raise


@contextmanager
def atomic_write(path: Path, *, follow_link: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once the block has ended without an error.

    Without `follow_link`, a symbolic link is itself replaced, and what it leads to stays as it is.
    """
    if follow_link:
        if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout, must not be replaced.
            with naming(path), path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.unlink(missing_ok=True)  # It could be a link too.
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""

    def finite(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: finite(item) for key, item in node.items()}
        if isinstance(node, list | tuple):
            return [finite(item) for item in node]
        return None if isinstance(node, float) and not math.isfinite(node) else node

    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path, follow_link=False) as file:
        file.write(to_json(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object.")
    return content


def check_format(path: Path, found: object, known: int) -> None:
    """Refuse a file whose format version this release cannot read."""
    if not isinstance(found, int):
        raise InputError(f"{path} was not written by fastexp: it has no format version.")
    if found > known:
        raise InputError(f"{path} has format {found}, but this fastexp reads up to format {known}. Upgrade fastexp.")


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def file_stamp(path: Path) -> str | None:
    """Return a file's digest, or the size and time of a large one. For anything that cannot be read, return None."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            is_large = status.st_size > MAX_DIGESTED_BYTES
            return f"{status.st_size} {status.st_mtime_ns}" if is_large else digest_file(path)
    return None


def digest_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
