"""Writing a store in a stream, without knowing its size."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fastexp.storage.layout import FORMAT, MANIFEST_ATTRIBUTE, ArrayLayout, chunk_path
from fastexp.support.files import digest_json

CHUNK_BYTES = 1 << 22


class RowWriter:
    """An array that grows by rows. It holds one chunk in memory."""

    def __init__(self, folder: Path, dtype: DTypeLike, row_shape: tuple[int, ...]) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        stored = np.dtype(dtype).newbyteorder("<")
        self._chunk = np.empty((max(CHUNK_BYTES // (stored.itemsize * math.prod(row_shape)), 1), *row_shape), stored)
        self._n_rows = 0
        self._digests: list[str] = []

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
                self._write(self._chunk)

    def close(self) -> ArrayLayout:
        left = self._n_rows % len(self._chunk)
        if not self._digests:  # A small array gets a chunk of its own size.
            self._chunk = self._chunk[: max(left, 1)]
        if left:
            self._chunk[left:] = 0  # Zarr's chunks are always whole.
            self._write(self._chunk)
        shape = (self._n_rows, *self._chunk.shape[1:])
        return ArrayLayout(shape, self._chunk.dtype.str, len(self._chunk), tuple(self._digests))

    def _write(self, chunk: NDArray[Any]) -> None:
        chunk_path(self._folder, len(self._digests), chunk.ndim).write_bytes(chunk.data)
        self._digests.append(xxhash.xxh3_128_hexdigest(chunk.data))


class StoreWriter:
    """Fills an empty folder. Give it to `create_once`, which makes the result atomic."""

    def __init__(self, folder: Path) -> None:
        import zarr  # Only writing needs it, and it takes a third of a second.

        self.info: dict[str, Any] = {}
        """Facts of the data, as JSON. They are part of the fingerprint."""
        self.notes: list[str] = []
        """What every run on this store must tell the user."""
        self._folder = folder
        self._root = zarr.create_group(folder, zarr_format=3)
        self._arrays: dict[str, RowWriter] = {}

    def array(self, name: str, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> RowWriter:
        self._arrays[name] = RowWriter(self._folder / name, dtype, row_shape)
        return self._arrays[name]

    def put(self, name: str, values: NDArray[Any]) -> None:
        self.array(name, values.dtype, values.shape[1:]).append(values)

    def close(self, **entries: Any) -> None:
        """Write Zarr's metadata, and the manifest with `entries` added."""
        layouts = {name: writer.close() for name, writer in self._arrays.items()}
        for name, layout in layouts.items():
            self._root.create_array(
                name,
                shape=layout.shape,
                dtype=layout.dtype,
                chunks=(layout.chunk_rows, *layout.shape[1:]),
                compressors=None,
                chunk_key_encoding={"name": "default", "separator": "."},
            )
        content = {"arrays": {name: asdict(layout) for name, layout in layouts.items()}, "info": self.info}
        self._root.attrs[MANIFEST_ATTRIBUTE] = {
            "format": FORMAT,
            "fingerprint": digest_json(content),
            "notes": self.notes,
            **entries,
            **content,
        }
