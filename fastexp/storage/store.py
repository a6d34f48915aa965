"""Opening a store."""

from pathlib import Path
from typing import Any, NoReturn

from fastexp.storage.layout import FORMAT, MANIFEST_ATTRIBUTE, METADATA_FILE, ArrayLayout, chunk_path
from fastexp.storage.reader import RowReader
from fastexp.storage.shards import ShardFormat, WindowReader, shard_path
from fastexp.support.errors import InputError
from fastexp.support.files import check_format, digest_file, read_json

VERIFY_CONTENT_UP_TO_BYTES = 1 << 28  # Hashing a larger store would delay each start, so only file sizes are checked.


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / METADATA_FILE).is_file():
        problem = f"has no {METADATA_FILE}" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} is not a whole store: it {problem}. `python -m fastexp.prepare` builds one.")
    manifest: dict[str, Any] = read_json(path / METADATA_FILE).get("attributes", {}).get(MANIFEST_ATTRIBUTE, {})
    check_format(path, manifest.get("format"), FORMAT)
    return manifest


class Store:
    """A prepared dataset on disk, as a read-only Zarr group of named arrays.

    `store[name]` returns an array's `RowReader`, and `name in store` says whether it exists. Opening checks the size of
    every chunk file, since Zarr itself would read a lost chunk as zeros. Stores up to 256 MiB are hashed too.

    Args:
        path: The store's folder.

    Attributes:
        manifest: The store's metadata. `manifest["info"]` holds what was put in `StoreWriter.info`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self._layouts = {name: ArrayLayout.from_json(entry) for name, entry in self.manifest["arrays"].items()}
        self._verify()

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

    def _verify(self) -> None:
        sharded = self.manifest.get("sharded", {})
        for name in (*self._layouts, *sharded):
            if not (self.path / name / METADATA_FILE).is_file():
                self._refuse(self.path / name / METADATA_FILE, "is missing")
        files = [
            (chunk_path(self.path / name, index, len(layout.shape)), layout.chunk_bytes, digest)
            for name, layout in self._layouts.items()
            for index, digest in enumerate(layout.chunk_digests)
        ]
        for name, array in sharded.items():
            files += [
                (shard_path(self.path / name, k), size, digest) for k, (size, digest) in enumerate(array["shards"])
            ]
        is_small = sum(size for _, size, _ in files) <= VERIFY_CONTENT_UP_TO_BYTES
        for file, size, digest in files:
            if not file.is_file():
                self._refuse(file, "is missing")
            if (found := file.stat().st_size) != size:
                self._refuse(file, f"has {found:,} bytes instead of {size:,}")
            if is_small and digest_file(file) != digest:
                self._refuse(file, "has changed since it was written")

    def _refuse(self, file: Path, problem: str) -> NoReturn:
        raise InputError(
            f"The store {self.path} is damaged: {file.relative_to(self.path).as_posix()} {problem}. "
            "Delete the store, and the next run will rebuild it from the raw files."
        )
