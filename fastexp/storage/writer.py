"""Writing a store in a stream, without knowing its size."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fastexp.storage.layout import FORMAT, MANIFEST_ATTRIBUTE, ArrayLayout, chunk_path
from fastexp.support.files import digest_json

CHUNK_BYTES = 1 << 22
CHUNKS_IN_FLIGHT = 2


class _Disk:
    """Writes chunks in the background, so that waiting for the disk overlaps with making the next ones."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(CHUNKS_IN_FLIGHT)
        self._pending: deque[Future[str]] = deque()

    def write(self, path: Path, chunk: NDArray[Any]) -> Future[str]:
        """The chunk must not change afterwards. The result is its digest."""
        if len(self._pending) == CHUNKS_IN_FLIGHT:
            self._pending.popleft().result()
        self._pending.append(self.pool.submit(self._write, path, chunk))
        return self._pending[-1]

    @staticmethod
    def _write(path: Path, chunk: NDArray[Any]) -> str:
        path.write_bytes(chunk.data)
        return xxhash.xxh3_128_hexdigest(chunk.data)


class RowWriter:
    """An array that grows by rows. It holds one chunk in memory."""

    def __init__(self, folder: Path, dtype: DTypeLike, row_shape: tuple[int, ...], disk: _Disk) -> None:
        folder.mkdir(parents=True)
        self._folder, self._disk = folder, disk
        stored = np.dtype(dtype).newbyteorder("<")
        self._chunk = np.empty((max(CHUNK_BYTES // (stored.itemsize * math.prod(row_shape)), 1), *row_shape), stored)
        self._n_rows = 0
        self._digests: list[Future[str]] = []

    def __len__(self) -> int:
        return self._n_rows

    def append(self, rows: ArrayLike) -> None:
        rows = np.asarray(rows)
        while len(rows):
            start = self._n_rows % len(self._chunk)
            taken, rows = rows[: len(self._chunk) - start], rows[len(self._chunk) - start :]
            np.copyto(self._chunk[start : start + len(taken)], taken, casting="safe")
            self._n_rows += len(taken)
            if start + len(taken) == len(self._chunk):
                self._write_chunk()

    def close(self) -> ArrayLayout:
        left = self._n_rows % len(self._chunk)
        if not self._digests:  # A small array gets a chunk of its own size.
            self._chunk = self._chunk[: max(left, 1)]
        if left:
            self._chunk[left:] = 0  # Zarr's chunks are always whole.
            self._write_chunk()
        shape = (self._n_rows, *self._chunk.shape[1:])
        return ArrayLayout(shape, self._chunk.dtype.str, len(self._chunk), tuple(d.result() for d in self._digests))

    def _write_chunk(self) -> None:
        path = chunk_path(self._folder, len(self._digests), self._chunk.ndim)
        self._digests.append(self._disk.write(path, self._chunk))
        self._chunk = np.empty_like(self._chunk)


class StoreWriter:
    """Fills an empty folder: add arrays, `flush`, then `describe`. `create_once` makes the result atomic."""

    def __init__(self, folder: Path) -> None:
        import zarr  # Only writing needs it, and it takes a third of a second.

        self.info: dict[str, Any] = {}
        """What models and tasks need to know of the data, as JSON. It is part of the fingerprint."""
        self.notes: list[str] = []
        """What every run on this store must warn the user of."""
        self.facts: list[str] = []
        """What every run reports that is no cause for concern."""
        self.origin: dict[str, Any] = {}
        """Where the rows came from, as JSON. It is no part of the fingerprint."""
        self.folder = folder
        """Scratch files may lie here for a while. A kill then leaves none outside the unfinished store."""
        self._root = zarr.create_group(folder, zarr_format=3)
        self._disk = _Disk()
        self._arrays: dict[str, RowWriter] = {}
        self._layouts: dict[str, ArrayLayout] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._disk.pool.shutdown(cancel_futures=True)

    def array(self, name: str, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> RowWriter:
        self._arrays[name] = RowWriter(self.folder / name, dtype, row_shape, self._disk)
        return self._arrays[name]

    def put(self, name: str, values: NDArray[Any]) -> None:
        self.array(name, values.dtype, values.shape[1:]).append(values)

    def flush(self) -> None:
        """Finish the arrays, and write Zarr's metadata for them."""
        for name, writer in self._arrays.items():
            layout = self._layouts[name] = writer.close()
            self._root.create_array(
                name,
                shape=layout.shape,
                dtype=layout.dtype,
                chunks=(layout.chunk_rows, *layout.shape[1:]),
                compressors=None,
                chunk_key_encoding={"name": "default", "separator": "."},
            )

    def describe(self, **entries: Any) -> None:
        """Write the manifest, with `entries` added."""
        content = {"arrays": {name: asdict(layout) for name, layout in self._layouts.items()}, "info": self.info}
        about = {"notes": self.notes, "facts": self.facts, "origin": self.origin, **entries}
        self._root.attrs[MANIFEST_ATTRIBUTE] = {
            "format": FORMAT,
            "fingerprint": digest_json(content),
            **about,
            **content,
        }
