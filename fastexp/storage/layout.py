"""A store's layout on disk: a Zarr v3 group of uncompressed arrays, each chunked along its rows only.

So a chunk file is plain C-order rows, which can be read and written without zarr. The manifest is the root group's
attribute "fastexp", since zarr warns about files that it does not know.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
METADATA_FILE = "zarr.json"
MANIFEST_ATTRIBUTE = "fastexp"


@dataclass(frozen=True)
class ArrayLayout:
    shape: tuple[int, ...]
    dtype: str
    chunk_rows: int
    chunk_digests: tuple[str, ...]

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "ArrayLayout":
        return cls(tuple(entry["shape"]), entry["dtype"], entry["chunk_rows"], tuple(entry["chunk_digests"]))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes


def chunk_path(array_folder: Path, index: int, ndim: int) -> Path:
    return array_folder / ".".join(["c", str(index), *["0"] * (ndim - 1)])
