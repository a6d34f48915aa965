"""Writing a store incrementally, without knowing its size in advance."""

import json
import math
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fastexp.storage.bucket import MANIFEST_ATTRIBUTE
from fastexp.storage.reader import FORMAT, ArrayLayout, chunk_path
from fastexp.storage.shards import SHARD_FRAMES, Shard, ShardFormat
from fastexp.support.files import digest_json

# Writing on other threads, so that the thread that puts blocks in order does little else.

Run = Callable[..., object]
"""Calls its first argument with the others: at once, as `operator.call` does, or later."""


def write_at(path: Path, offset: int, *blocks: Any) -> None:
    """Write into a file, which is created if need be, and never shortened."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666)) as file:
        file.seek(offset)
        file.writelines(blocks)


@contextmanager
def in_background(pool: Executor, ahead: int) -> Iterator[Run]:
    """Yield a function that runs calls on threads, at most `ahead` at once. All have ended when the block does."""
    pending: deque[Future[Any]] = deque()

    def run(function: Callable[..., object], *arguments: Any) -> None:
        pending.append(pool.submit(function, *arguments))
        if len(pending) > ahead:
            pending.popleft().result()

    try:
        yield run
    finally:
        wait(pending)
    for future in pending:
        future.result()


CHUNK_BYTES = 1 << 22
FLAT_KEYS: Any = {"name": "default", "separator": "."}


class RowWriter:
    """An array that grows by rows, as `StoreWriter.array` returns it. The rows go straight to disk.

    Args:
        folder: Where its chunk files go.
        dtype: Its NumPy dtype.
        row_shape: The shape of one row.
    """

    def __init__(self, folder: Path, dtype: DTypeLike, row_shape: tuple[int, ...]) -> None:
        folder.mkdir(parents=True)
        self._folder, self._row_shape = folder, row_shape
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._chunk_rows = max(CHUNK_BYTES // (self._dtype.itemsize * max(math.prod(row_shape), 1)), 1)
        self._n_rows = 0
        self._hasher = xxhash.xxh3_128()
        self._digests: list[str] = []

    def __len__(self) -> int:
        return self._n_rows

    def append(self, rows: ArrayLike, run: Run = operator.call) -> None:
        """Add rows of shape (N, *row_shape). Their dtype must cast to the array's without loss.

        `run(function, *arguments)` makes each write. One that hands it to a thread must finish before the store does.
        """
        rows = np.asarray(rows).astype(self._dtype, order="C", casting="safe", copy=False)
        if rows.shape[1:] != self._row_shape:
            raise ValueError(f"{self._folder} takes rows of shape {self._row_shape}, not {rows.shape[1:]}.")
        while len(rows):
            room = self._chunk_rows - self._n_rows % self._chunk_rows
            taken, rows = rows[:room], rows[room:]
            offset = (self._chunk_rows - room) * taken[:1].nbytes
            run(write_at, chunk_path(self._folder, len(self._digests), taken.ndim), offset, taken.data)
            self._hasher.update(taken.data)
            self._n_rows += len(taken)
            if len(taken) == room:
                self._end_chunk()

    def close(self) -> ArrayLayout:
        """Write the last chunk, and return the array's layout. `StoreWriter.flush` calls this for you."""
        shape = (self._n_rows, *self._row_shape)
        if not self._digests and self._n_rows:  # A small array gets a chunk of its own size.
            self._chunk_rows = self._n_rows
            self._end_chunk()
        # Zarr requires full chunks, so pad the last one with zeros.
        self.append(np.zeros((-self._n_rows % self._chunk_rows, *self._row_shape), self._dtype))
        return ArrayLayout(shape, self._dtype.str, self._chunk_rows, tuple(self._digests))

    def _end_chunk(self) -> None:
        self._digests.append(self._hasher.hexdigest())
        self._hasher.reset()


class StoreWriter:
    """Writes a store. `StoredDataset.fill` receives one, and adds arrays to it with `put` or `array`.

    Args:
        folder: An empty folder. Keep temporary files in it too, so that a killed job leaves none elsewhere.

    Attributes:
        info: What models and tasks need to know about the data, as JSON. It is part of the data's fingerprint.
        notes: Warnings that every run on this store shows, such as how many rows were skipped.
        facts: Lines that every run on this store logs.
        origin: Where the rows came from, as JSON. It is not part of the fingerprint.
        earlier_s: Seconds of earlier work that this store reuses. They are added to its recorded build time.
    """

    def __init__(self, folder: Path) -> None:
        import zarr  # Only writing needs it, and it takes a third of a second.

        self.info: dict[str, Any] = {}
        self.notes: list[str] = []
        self.facts: list[str] = []
        self.origin: dict[str, Any] = {}
        self.folder = folder
        self.earlier_s = 0.0
        self._sharded: dict[str, Any] = {}
        self._metadata: dict[str, Any] = {}  # zarr's own files need hard links, which exFAT and many mounts lack.
        self._root = zarr.create_group(self._metadata, zarr_format=3)
        self._arrays: dict[str, RowWriter] = {}
        self._layouts: dict[str, ArrayLayout] = {}
        self._dimensions: dict[str, Sequence[str]] = {}

    def array(
        self, name: str, dtype: DTypeLike, row_shape: tuple[int, ...] = (), dimensions: Sequence[str] | None = None
    ) -> RowWriter:
        """Create an empty array, and return the `RowWriter` that appends to it.

        Args:
            name: The array's name in the store. It may contain slashes.
            dtype: Its NumPy dtype.
            row_shape: The shape of one row. The default gives a vector.
            dimensions: A name for each axis, rows first, as xarray needs. Axes of one name must be equally long. None
                names them after the array.
        """
        self._dimensions[name] = dimensions or [f"{name.replace('/', '_')}_{k}" for k in range(1 + len(row_shape))]
        self._arrays[name] = RowWriter(self.folder / name, dtype, row_shape)
        return self._arrays[name]

    def put(self, name: str, values: NDArray[Any], dimensions: Sequence[str] | None = None) -> None:
        """Store the numeric array `values`, of shape (rows, ...), under `name`. `array` describes `dimensions`."""
        self.array(name, values.dtype, values.shape[1:], dimensions).append(values)

    def adopt_shards(self, name: str, layout: ShardFormat, shards: list[Shard], n_frames: int | None = None) -> None:
        """Register a sharded array whose files the caller has already written to `folder / name`.

        Args:
            name: The array's name in the store.
            layout: Its channels, columns, dtype and compression.
            shards: The size in bytes and the digest of each shard file, in order.
            n_frames: The array's length. None is that of whole shards.
        """
        options = layout.zarr_options(n_frames or len(shards) * SHARD_FRAMES)
        self._root.create_array(name, **options, compressors=None, chunk_key_encoding=FLAT_KEYS)
        self._sharded[name] = {"format": asdict(layout), "shards": shards}

    def flush(self) -> None:
        """Finish the arrays, and make Zarr's metadata for them. `StoredDataset` does this after `fill`."""
        for name, writer in self._arrays.items():
            layout = self._layouts[name] = writer.close()
            self._root.create_array(
                name,
                shape=layout.shape,
                dtype=layout.dtype,
                chunks=(layout.chunk_rows, *(max(size, 1) for size in layout.shape[1:])),  # A row may be empty.
                dimension_names=self._dimensions[name],
                compressors=None,
                chunk_key_encoding=FLAT_KEYS,
            )

    def describe(self, **entries: Any) -> None:
        """Write the metadata and the manifest, with `entries` added. `StoredDataset` does this last."""
        info = json.loads(json.dumps(self.info, default=lambda value: value.tolist()))  # As it will be read and hashed.
        content = {"arrays": {name: asdict(layout) for name, layout in self._layouts.items()}, "info": info}
        if self._sharded:
            content["sharded"] = self._sharded
        about = {"notes": self.notes, "facts": self.facts, "origin": self.origin, **entries}
        manifest = json.loads(json.dumps({"format": FORMAT, "fingerprint": digest_json(content), **about, **content}))
        self._root.attrs[MANIFEST_ATTRIBUTE] = manifest | {"checksum": digest_json(manifest)}
        for name, document in self._metadata.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(document.to_bytes())
