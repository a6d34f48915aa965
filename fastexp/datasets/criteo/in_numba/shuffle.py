"""A uniform shuffle of more rows than fit in memory.

Each row gets a random key, and the rows are sorted by it. They are partitioned into files (piles) by key range,
recursively, until each file can be sorted in memory. So the order depends only on the seed, not on any size below.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.criteo.rows import N_DENSE, N_IDS, Rows
from fastexp.datasets.parallel import ordered_map
from fastexp.kernels.jit import kernel

RECORD = np.dtype(
    [("key", np.uint64), ("dense", np.float32, N_DENSE), ("ids", np.uint32, N_IDS), ("labels", np.int8)], align=True
)
ROWS_PER_FILE = 1 << 15
ROWS_IN_MEMORY = 2 * ROWS_PER_FILE
MAX_OPEN_FILES = 128

Records = NDArray[Any]


def shuffle(
    blocks: Iterable[Rows], n_rows: int, seed: int, like_torchrec: bool, folder: Path, pool: Executor, ahead: int
) -> Iterator[Rows]:
    """Yield the rows in shuffled order. `folder` holds up to one extra copy of them meanwhile, and is left empty."""
    keyed = _torchrec_keys(blocks, n_rows, seed) if like_torchrec else _random_keys(blocks, seed)
    sorter = _Sorter(pool, ahead)
    piles = sorter.deal(keyed, n_rows, range(n_rows if like_torchrec else 2**64), folder / "pile")
    for records in ordered_map(pool, _sort_file, piles, ahead):
        yield _as_rows(records)


def _random_keys(blocks: Iterable[Rows], seed: int) -> Iterator[tuple[NDArray[np.uint64], Rows]]:
    generator = np.random.PCG64(seed)
    return ((generator.random_raw(len(rows.labels)), rows) for rows in blocks)


def _torchrec_keys(blocks: Iterable[Rows], n_rows: int, seed: int) -> Iterator[tuple[NDArray[np.uint64], Rows]]:
    """Key the rows by torchrec's permutation. It cannot be streamed, so it takes 4 bytes per row, and 8 at first."""
    order = np.arange(n_rows, dtype=np.min_scalar_type(n_rows))
    np.random.RandomState(seed).shuffle(order)
    places = np.empty_like(order)
    for start in range(0, n_rows, ROWS_IN_MEMORY):
        taken = order[start : start + ROWS_IN_MEMORY]
        places[taken] = np.arange(start, start + len(taken))
    del order
    for rows in blocks:
        yield places[: len(rows.labels)].astype(np.uint64), rows
        places = places[len(rows.labels) :]


@dataclass(frozen=True)
class _Sorter:
    pool: Executor
    ahead: int

    def deal(
        self, keyed: Iterable[tuple[NDArray[np.uint64], Rows]], n_rows: int, keys: range, stem: Path
    ) -> Iterator[Path]:
        """Partition the rows into files that fit in memory, and yield those in key order."""
        n_piles = min(max(-(-n_rows // ROWS_PER_FILE), 2), MAX_OPEN_FILES)
        width = -(-(keys.stop - keys.start) // n_piles)
        paths = [stem.with_name(f"{stem.name}-{pile}") for pile in range(n_piles)]
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            group = partial(_group, first_key=keys.start, width=width, n_piles=n_piles)
            for records, ends in ordered_map(self.pool, group, keyed, self.ahead):
                for file, start, stop in zip(files, [0, *ends], ends, strict=False):
                    file.write(records[start:stop].data)
        for pile, path in enumerate(paths):
            if (size := path.stat().st_size // RECORD.itemsize) <= ROWS_IN_MEMORY:
                yield path
            else:
                first = keys.start + pile * width
                yield from self.deal(_read_back(path), size, range(first, first + width), path)


def _group(
    keyed: tuple[NDArray[np.uint64], Rows], first_key: int, width: int, n_piles: int
) -> tuple[Records, list[int]]:
    """Return the rows as records grouped by pile, and the end offset of each pile."""
    keys, rows = keyed
    piles = ((keys - np.uint64(first_key)) // np.uint64(width)).astype(np.uint8)
    records = np.zeros(len(keys), RECORD)
    _gather(np.argsort(piles, kind="stable"), keys, rows.labels, rows.dense, rows.ids, records)
    return records, np.bincount(piles, minlength=n_piles).cumsum().tolist()


@kernel
def _gather(
    order: NDArray[np.intp],
    keys: NDArray[np.uint64],
    labels: NDArray[np.int8],
    dense: NDArray[np.float32],
    ids: NDArray[np.uint32],
    records: Records,
) -> None:
    for k, row in enumerate(order):
        record = records[k]
        record["key"], record["labels"] = keys[row], labels[row]
        for column in range(N_DENSE):
            record["dense"][column] = dense[row, column]
        for column in range(N_IDS):
            record["ids"][column] = ids[row, column]


def _read_back(path: Path) -> Iterator[tuple[NDArray[np.uint64], Rows]]:
    with path.open("rb") as file:
        while len(records := np.frombuffer(file.read(ROWS_PER_FILE * RECORD.itemsize), RECORD)):
            yield records["key"].copy(), Rows(*(records[name].copy() for name in Rows._fields))
    path.unlink()


def _sort_file(path: Path) -> Records:
    records = np.fromfile(path, RECORD)
    path.unlink()
    keys = records["key"].copy()
    order = np.argsort(keys)  # Several times faster than a stable sort, which only equal keys need.
    if (np.diff(keys[order]) == 0).any():
        order = np.argsort(keys, kind="stable")
    return records.take(order)


def _as_rows(records: Records) -> Rows:
    return Rows(records["labels"], records["dense"], records["ids"])
