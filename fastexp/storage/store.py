"""Opening a store."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from fastexp.storage.digests import Stamp
from fastexp.storage.layout import FORMAT, MANIFEST_ATTRIBUTE, METADATA_FILE, ArrayLayout, chunk_path
from fastexp.storage.reader import RowReader
from fastexp.storage.shards import ShardFormat, WindowReader, shard_path
from fastexp.support.errors import InputError
from fastexp.support.files import check_format, digest_file, digest_json, read_json
from fastexp.support.terminal import progress

VERIFY_CONTENT_UP_TO_BYTES = 1 << 28  # At every opening. For a larger store, that would delay each start.
RECEIPTS = "digests/verified"


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / METADATA_FILE).is_file():
        problem = f"has no {METADATA_FILE}" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} is not a whole store: it {problem}. `python -m fastexp.prepare` builds one.")
    manifest: dict[str, Any] = read_json(path / METADATA_FILE).get("attributes", {}).get(MANIFEST_ATTRIBUTE, {})
    check_format(path, manifest.get("format"), FORMAT)
    return manifest


class Store:
    """A prepared dataset on disk, as a read-only Zarr group of named arrays.

    `store[name]` returns an array's `RowReader`, and `name in store` says whether it exists. Opening verifies the
    store, since Zarr itself would read a lost chunk as zeros. One over 256 MiB is hashed only when its files are new
    or have changed.

    Args:
        path: The store's folder.
        cache_dir: Where to remember that a large store was verified. With None, it is hashed each time.
        verify: True hashes it in any case. False trusts it, as whoever has just written it may.

    Attributes:
        manifest: The store's metadata. `manifest["info"]` holds what was put in `StoreWriter.info`.
    """

    def __init__(self, path: Path, cache_dir: Path | None = None, *, verify: bool | None = None) -> None:
        self.path = path
        self._receipts = cache_dir and cache_dir / RECEIPTS
        self.manifest = read_manifest(path)
        content = {key: self.manifest[key] for key in ("arrays", "info", "sharded") if key in self.manifest}
        if digest_json(content) != self.manifest.get("fingerprint"):
            self._refuse(path / METADATA_FILE, "has changed since it was written")
        self._layouts = {name: ArrayLayout.from_json(entry) for name, entry in self.manifest["arrays"].items()}
        self._check_sizes()
        if verify is None:
            verify = not ((receipt := self._receipt()) and receipt.exists())
        if verify:
            self._check_digests()
        self._remember_verified()

    def __contains__(self, name: str) -> bool:
        return name in self._layouts

    def __getitem__(self, name: str) -> RowReader:
        return RowReader(self.path / name, self._layouts[name])

    def shard_format(self, name: str) -> ShardFormat:
        """Return the channels, columns, dtype and compression of the sharded array `name`, such as SELD's features."""
        return ShardFormat(**self.manifest["sharded"][name]["format"])

    def windows(self, name: str) -> WindowReader:
        """Return a reader of time windows from the sharded array `name`, of shape (channels, frames, columns)."""
        return WindowReader(self.path / name, self.shard_format(name))

    def _check_digests(self) -> None:
        files = self._files()
        with progress(f"Verifying {self.path.name}", len(files)) as advance:
            for file, _, digest in files:
                if digest_file(file) != digest:
                    self._forget_verified()
                    self._refuse(file, "has changed since it was written")
                advance(1, "")

    def _files(self) -> list[tuple[Path, int, str]]:
        """Each chunk and shard, with its size and its digest."""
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
        """The file that says that a large store was verified. A copy, or any write, gives it another name."""
        files = self._files()
        if self._receipts is None or sum(size for _, size, _ in files) <= VERIFY_CONTENT_UP_TO_BYTES:
            return None
        return self._receipts / digest_json([(Stamp.of(file), digest) for file, _, digest in files])

    def _remember_verified(self) -> None:
        if receipt := self._receipt():
            with suppress(OSError):  # With a read-only cache, each run verifies.
                receipt.parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()

    def _forget_verified(self) -> None:
        if receipt := self._receipt():
            with suppress(OSError):
                receipt.unlink()

    def _refuse(self, file: Path, problem: str) -> NoReturn:
        raise InputError(
            f"The store {self.path} is damaged: {file.relative_to(self.path).as_posix()} {problem}. "
            "Delete the store, and the next run will rebuild it from the raw files."
        )
