"""A uniform shuffle of more rows than fit in memory.

Each row gets a random key, and the rows are sorted by it. They are partitioned into files (piles) by key range,
recursively, until each file can be sorted in memory. So the order depends only on the seed, not on any size below.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.click_logs.settings import Rows
from fastexp.datasets.parallel import ordered_map
from fastexp.kernels.jit import kernel

ROWS_PER_FILE = 1 << 15
ROWS_IN_MEMORY = 2 * ROWS_PER_FILE
MAX_OPEN_FILES = 128

Records = NDArray[Any]


def shuffle(
    blocks: Iterable[Rows], n_rows: int, seed: int, like_torchrec: bool, folder: Path, pool: Executor, ahead: int
) -> Iterator[Rows]:
    """Yield the rows in shuffled order. `folder` holds up to one extra copy of them meanwhile, and is left empty."""
    blocks = iter(blocks)
    first = next(blocks)
    dense, ids = ("dense", np.float32, first.dense.shape[1:]), ("ids", np.uint32, first.ids.shape[1:])
    record = np.dtype([("key", np.uint64), dense, ids, ("labels", np.int8)], align=True)
    blocks = chain([first], blocks)
    keyed = _torchrec_keys(blocks, n_rows, seed) if like_torchrec else _random_keys(blocks, seed)
    sorter = _Sorter(pool, ahead, record)
    piles = sorter.deal(keyed, n_rows, range(n_rows if like_torchrec else 2**64), folder / "pile")
    for records in ordered_map(pool, partial(_sort_file, record=record), piles, ahead):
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
    record: np.dtype[Any]

    def deal(
        self, keyed: Iterable[tuple[NDArray[np.uint64], Rows]], n_rows: int, keys: range, stem: Path
    ) -> Iterator[Path]:
        """Partition the rows into files that fit in memory, and yield those in key order."""
        n_piles = min(max(-(-n_rows // ROWS_PER_FILE), 2), MAX_OPEN_FILES)
        width = -(-(keys.stop - keys.start) // n_piles)
        paths = [stem.with_name(f"{stem.name}-{pile}") for pile in range(n_piles)]
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            group = partial(_group, record=self.record, first_key=keys.start, width=width, n_piles=n_piles)
            for records, ends in ordered_map(self.pool, group, keyed, self.ahead):
                for file, start, stop in zip(files, [0, *ends], ends, strict=False):
                    file.write(records[start:stop].data)
        for pile, path in enumerate(paths):
            if (size := path.stat().st_size // self.record.itemsize) <= ROWS_IN_MEMORY:
                yield path
            else:
                first = keys.start + pile * width
                yield from self.deal(_read_back(path, self.record), size, range(first, first + width), path)


def _group(
    keyed: tuple[NDArray[np.uint64], Rows], record: np.dtype[Any], first_key: int, width: int, n_piles: int
) -> tuple[Records, list[int]]:
    """Return the rows as records grouped by pile, and the end offset of each pile."""
    keys, rows = keyed
    piles = ((keys - np.uint64(first_key)) // np.uint64(width)).astype(np.uint8)
    order, records = np.argsort(piles, kind="stable"), np.zeros(len(keys), record)
    records["key"], records["labels"] = keys[order], rows.labels[order]
    _gather(order, rows.dense.view(np.uint32), rows.ids, records.view(np.uint32).reshape(len(keys), -1))
    return records, np.bincount(piles, minlength=n_piles).cumsum().tolist()


@kernel
def _gather(
    order: NDArray[np.intp], dense: NDArray[np.uint32], ids: NDArray[np.uint32], words: NDArray[np.uint32]
) -> None:
    """Fill the records as plain words, after the two of the key, so that one kernel serves every width."""
    for k in range(len(order)):
        row, first_id = np.uint64(order[k]), np.uint64(2 + dense.shape[1])
        for column in range(dense.shape[1]):
            words[k, np.uint64(2 + column)] = dense[row, column]
        for column in range(ids.shape[1]):
            words[k, first_id + np.uint64(column)] = ids[row, column]


def _read_back(path: Path, record: np.dtype[Any]) -> Iterator[tuple[NDArray[np.uint64], Rows]]:
    with path.open("rb") as file:
        while len(records := np.frombuffer(file.read(ROWS_PER_FILE * record.itemsize), record)):
            yield records["key"].copy(), Rows(*(records[name].copy() for name in Rows._fields))
    path.unlink()


def _sort_file(path: Path, record: np.dtype[Any]) -> Records:
    records = np.fromfile(path, record)
    path.unlink()
    keys = records["key"].copy()
    order = np.argsort(keys)  # Several times faster than a stable sort, which only equal keys need.
    if (np.diff(keys[order]) == 0).any():
        order = np.argsort(keys, kind="stable")
    return records.take(order)


def _as_rows(records: Records) -> Rows:
    return Rows(records["labels"], records["dense"], records["ids"])
