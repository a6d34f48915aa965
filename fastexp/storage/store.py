"""Opening a store."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from fastexp.storage import bucket
from fastexp.storage.bucket import MANIFEST_ATTRIBUTE, METADATA_FILE, BlockStore, StoreFile
from fastexp.storage.digests import Stamp
from fastexp.storage.reader import FORMAT, ArrayLayout, RowReader, chunk_path
from fastexp.storage.shards import ShardFormat, WindowReader, shard_path
from fastexp.support.config_keys import get_key
from fastexp.support.errors import InputError
from fastexp.support.files import check_format, digest_file, digest_json, read_json
from fastexp.support.machine import default_cache_dir
from fastexp.support.terminal import progress
from fastexp.support.urls import as_path, is_url

VERIFY_CONTENT_UP_TO_BYTES = 1 << 28  # At every opening. For a larger store, that would delay each start.
BLOCKS, CACHE_GB = "blocks", 16.0
RECEIPTS = "digests/verified"
DATASET_KEYS: dict[str, Any] = {"kind_format": int, "inputs": str, "settings": dict, "splits": dict, "synthetic": bool}
DATASET_KEYS |= {"made_from": str | None, "time_s": int | float, "peak_rss_mb": int | float}


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / METADATA_FILE).is_file():
        problem = (
            f"has no {METADATA_FILE}" if path.is_dir() else "is not a folder" if path.exists() else "does not exist"
        )
        remedy = "`fastexp prepare publish=URL` uploads" if is_url(path) else "`fastexp prepare` builds"
        raise InputError(f"{path} is not a whole store: it {problem}. {remedy} one.")
    manifest: dict[str, Any] = get_key(read_json(path / METADATA_FILE), f"attributes.{MANIFEST_ATTRIBUTE}") or {}
    check_format(path, get_key(manifest, "format"), FORMAT)
    content = {key: manifest[key] for key in ("arrays", "info", "sharded") if key in manifest}
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    is_whole = digest_json(content) == manifest.get("fingerprint") and {"notes", "facts"} <= manifest.keys()
    if "checksum" in manifest:
        is_whole &= manifest["checksum"] == digest_json(rest)
    elif manifest.keys() & {"kind_format", "made_from"}:  # Format 1 may have no checksum.
        is_whole &= all(isinstance(manifest.get(key, ()), kind) for key, kind in DATASET_KEYS.items())
    if not is_whole:
        raise _damaged(path, METADATA_FILE, "has changed since it was written")
    return manifest


def _damaged(store: Path, file: str, problem: str) -> InputError:
    return InputError(
        f"The store {store} is damaged: {file} {problem}. "
        "Delete it, and make it again from the raw files. A run does that itself for a store in its cache."
    )


class Store:
    """A prepared dataset on disk, as a read-only Zarr group of named arrays.

    `store[name]` returns an array's `RowReader`, and `name in store` says whether it exists. Opening verifies the
    store, since Zarr itself would read a lost chunk as zeros. One over 256 MiB is hashed only when its files are new
    or have changed. One in a bucket is read through a local cache, and each block is checked as it is read.

    Args:
        path: The store's folder, or its URL.
        cache_dir: Where to remember that a large store was verified. With None, it is hashed each time.
        verify: True hashes it in any case. False trusts it this once, as whoever has just written it may.
        cache_gb: The most that the blocks of stores in buckets take in `cache_dir`.

    Attributes:
        manifest: The store's metadata. `manifest["info"]` holds what was put in `StoreWriter.info`.
    """

    def __init__(
        self, path: str | Path, cache_dir: Path | None = None, *, verify: bool | None = None, cache_gb: float = CACHE_GB
    ) -> None:
        self.path = path = as_path(path)
        if is_url(path):
            path.list_all()  # type: ignore[attr-defined]
        self._receipts = cache_dir and cache_dir / RECEIPTS
        self.manifest = read_manifest(path)
        self._layouts = {name: ArrayLayout.from_json(entry) for name, entry in self.manifest["arrays"].items()}
        self._check_sizes()
        self.blocks = None
        if is_url(path):
            folder, limit = (cache_dir or default_cache_dir()) / BLOCKS, int(cache_gb * 1e9)
            self.blocks = BlockStore(path, self._named_files(), self.manifest.get("blocks", {}), folder, limit)
            self._receipts, verify = None, bool(verify)
        if verify is None:
            verify = not ((receipt := self._receipt()) and receipt.exists())
        if verify:
            self._check_digests()
            self._remember_verified()

    def __contains__(self, name: str) -> bool:
        return name in self._layouts

    def __getitem__(self, name: str) -> RowReader:
        return RowReader(self.path / name, self._layouts[name], self.blocks)

    def shard_format(self, name: str) -> ShardFormat:
        """Return the channels, columns, dtype and compression of the sharded array `name`, such as SELD's features."""
        return ShardFormat(**self.manifest["sharded"][name]["format"])

    def windows(self, name: str) -> WindowReader:
        """Return a reader of time windows from the sharded array `name`, of shape (channels, frames, columns)."""
        return WindowReader(self.path / name, self.shard_format(name), self.blocks)

    def publish(self, url: str) -> None:
        """Upload the store to `url`, where it appears whole or not at all. A second call goes on where one stopped."""
        if self.blocks:
            raise InputError(f"publish needs a local store, but {self.path} is in a bucket already.")
        bucket.publish(self.path, self.manifest, self._named_files(), as_path(url))

    def _named_files(self) -> list[StoreFile]:
        sharded = {self.path / name for name in self.manifest.get("sharded", {})}
        return [
            StoreFile(file.relative_to(self.path).as_posix(), size, digest, file.parent in sharded)
            for file, size, digest in self._files()
        ]

    def _check_digests(self) -> None:
        files = self._files()
        with progress(f"Verifying {self.path.name}", len(files)) as advance:
            for file, _, digest in files:
                if digest_file(file) != digest:
                    self._forget_verified()
                    self._refuse(file, "has changed since it was written")
                advance(1, "")

    def _files(self) -> list[tuple[Path, int, str]]:
        """Return each chunk and shard, with its size and its digest."""
        files = [
            (chunk_path(self.path / name, index, len(layout.shape)), layout.chunk_bytes, digest)
            for name, layout in self._layouts.items()
            for index, digest in enumerate(layout.chunk_digests)
        ]
        for name, array in self.manifest.get("sharded", {}).items():
            files += [
                (shard_path(self.path / name, k), size, digest) for k, (size, digest) in enumerate(array["shards"])
            ]
        return files

    def _check_sizes(self) -> None:
        for name in (*self._layouts, *self.manifest.get("sharded", {})):
            if not (self.path / name / METADATA_FILE).is_file():
                self._refuse(self.path / name / METADATA_FILE, "is missing")
        for file, size, _ in self._files():
            if not file.is_file():
                self._refuse(file, "is missing")
            if (found := file.stat().st_size) != size:
                self._refuse(file, f"has {found:,} bytes instead of {size:,}")

    def _receipt(self) -> Path | None:
        """Return the file that says that a large store was verified. A copy, or any write, gives it another name."""
        files = self._files()
        if self._receipts is None or sum(size for _, size, _ in files) <= VERIFY_CONTENT_UP_TO_BYTES:
            return None
        return self._receipts / digest_json([(Stamp.of(file), digest) for file, _, digest in files])

    def _remember_verified(self) -> None:
        if receipt := self._receipt():
            with suppress(OSError):  # With a read-only cache, each run verifies.
                receipt.parent.mkdir(parents=True, exist_ok=True)
                for file, _, _ in self._files():  # They may have been read from memory, which a power cut would lose.
                    with file.open("rb+" if os.name == "nt" else "rb") as opened:
                        os.fsync(opened.fileno())
                receipt.touch()

    def _forget_verified(self) -> None:
        if receipt := self._receipt():
            with suppress(OSError):
                receipt.unlink()

    def _refuse(self, file: Path, problem: str) -> NoReturn:
        raise _damaged(self.path, file.relative_to(self.path).as_posix(), problem)
