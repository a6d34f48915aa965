"""A disk cache of parsed rows, keyed by the raw file's content, so that no file is parsed twice.

A spool is one file of blocks, each holding the four arrays of `RawRows` end to end.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from io import FileIO
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from fastexp.datasets.criteo.in_numba.batches import parse_parquet
from fastexp.datasets.criteo.in_numba.parser import parse_text
from fastexp.datasets.criteo.inputs.arrays import ArrayLayout, read_arrays
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.rows import N_DENSE, N_IDS, Leniency, RawRows, Tally
from fastexp.storage.background import in_background, write_at
from fastexp.storage.digests import Digests
from fastexp.storage.receipts import read_receipt, write_receipt
from fastexp.support.errors import InputError
from fastexp.support.files import digest_json
from fastexp.support.memory import keep_freed_memory
from fastexp.support.terminal import log, progress

FORMAT = 1
WORDS_PER_ROW = N_DENSE + N_IDS + 1
ROW_BYTES = 4 * WORDS_PER_ROW + 1
MB = 1 << 20


class Piece(NamedTuple):
    """Some rows of one block."""

    spool: "Spool"
    offset: int
    block_rows: int
    rows: slice

    def read(self) -> RawRows:
        n = self.block_rows
        with FileIO(self.spool.path) as file:
            data = _fill(file, self.offset, np.empty(n * ROW_BYTES, np.uint8))
        words = data[: 4 * WORDS_PER_ROW * n].view("<u4")
        dense = words[: N_DENSE * n].view("<f4" if self.spool.transformed else "<i4").reshape(n, N_DENSE)
        ids = words[N_DENSE * n : -n].reshape(N_IDS, n)
        return RawRows(data[-n:].view(np.int8), dense, ids, words[-n:]).select(self.rows)


def read_ids(pieces: Sequence[Piece], column: int) -> NDArray[np.uint32]:
    """Read one column's ids from pieces of one spool. `column=N_IDS` reads `missing_ids` instead."""
    ids, at = np.empty(sum(piece.rows.stop - piece.rows.start for piece in pieces), "<u4"), 0
    with FileIO(pieces[0].spool.path) as file:
        for _, offset, block_rows, rows in pieces:
            place = offset + 4 * ((N_DENSE + column) * block_rows + rows.start)
            at += len(_fill(file, place, ids[at : at + rows.stop - rows.start]))
    return ids


def _fill(file: FileIO, offset: int, array: NDArray[Any]) -> NDArray[Any]:
    file.seek(offset)
    if file.readinto(array.data) != array.nbytes:
        raise InputError(f"{file.name} was cut short while it was in use. Run again.")
    return array


@dataclass(frozen=True)
class Spool:
    path: Path
    block_rows: list[int]
    tally: Tally
    transformed: bool
    earlier_s: float = 0.0  # the seconds that parsing took, if an earlier job did it

    def pieces(self, rows: range) -> Iterator[Piece]:
        start = 0
        for n in self.block_rows:
            if start < rows.stop and start + n > rows.start:
                yield Piece(self, start * ROW_BYTES, n, slice(max(rows.start - start, 0), min(rows.stop - start, n)))
            start += n


def spool_all(
    sources: Sequence[Source], leniency: Leniency, folder: Path, digests: Digests, threads: int
) -> list[Spool]:
    """Return a spool for each source. Decompression is serial, so several files are read at once, into one pool."""
    folder.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    n_readers = min(threads, len(sources))
    with (
        progress("Parsing, MB", sum(source.n_bytes for source in sources) // MB) as advance,
        ThreadPoolExecutor(threads) as parsers,
        ThreadPoolExecutor(n_readers) as readers,
    ):
        spooler = _Spooler(leniency, folder, digests, parsers, threads // n_readers + 1, n_readers, advance, Event())
        try:
            spools = list(readers.map(spooler.find_or_make, sources))
        except KeyboardInterrupt:  # Only Ctrl-C stops the other files. After a bad row, they finish and are cached.
            spooler.interrupted.set()
            raise
    if n_reused := sum(spool.earlier_s > 0 for spool in spools):
        log.info(f"{n_reused} of {len(spools)} file(s) had been parsed before.")
    return spools


@dataclass(frozen=True)
class _Spooler:
    leniency: Leniency
    folder: Path
    digests: Digests
    parsers: Executor
    ahead: int
    n_readers: int
    advance: Callable[[int, str], None]
    interrupted: Event

    def find_or_make(self, source: Source) -> Spool:
        sketch = self.digests.sketch(source.path)
        with FileLock(self.folder / f".{sketch}.lock"):
            if all(map(self.digests.if_known, source.paths)) and (spool := self._find(source)):
                self.advance(source.n_bytes // MB, source.path.name)
                return spool
            partial = self.folder / f".{sketch}.partial"
            try:
                return self._make(source, partial)
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, source: Source) -> Path:
        return self.folder / f"{digest_json([FORMAT, [*map(self.digests.of, source.paths)], self.leniency])}.rows"

    def _find(self, source: Source) -> Spool | None:
        path = self._path(source)
        if kept := read_receipt(path.with_suffix(".json")):
            return Spool(path, kept["block_rows"], Tally(**kept["tally"]), source.transformed, kept["time_s"])
        return None

    def _make(self, source: Source, partial: Path) -> Spool:
        started, tally, hasher = time.perf_counter(), Tally(), xxhash.xxh3_128()
        block_rows: list[int] = []
        offset = partial.write_bytes(b"")
        with in_background(self.parsers, self.ahead - 1) as run:
            for rows in self._read(source, tally):
                if self.interrupted.is_set():
                    raise KeyboardInterrupt
                arrays = rows.dense, rows.ids, rows.missing_ids, rows.labels
                blocks = [np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data for array in arrays]
                run(write_at, partial, offset, *blocks)
                for block in blocks:
                    hasher.update(block)
                block_rows.append(len(rows.labels))
                offset += ROW_BYTES * len(rows.labels)
        path = partial.replace(self._path(source))
        time_s = (time.perf_counter() - started) / self.n_readers
        write_receipt(
            path.with_suffix(".json"), {path: hasher.hexdigest()}, time_s, block_rows=block_rows, tally=asdict(tally)
        )
        return Spool(path, block_rows, tally, source.transformed)

    def _read(self, source: Source, tally: Tally) -> Iterator[RawRows]:
        if isinstance(source.layout, ArrayLayout):
            if len(source.paths) == 1:
                yield from parse_parquet(source, self.leniency, tally, self.parsers, self.ahead)
            else:
                yield from read_arrays(source.paths, source.layout, self.leniency, tally)
            self.advance(source.n_bytes // MB, source.path.name)
            return
        n_bytes = 0
        with self.digests.reading(source.path) as hasher:

            def observe(data: memoryview) -> None:
                nonlocal n_bytes
                hasher.update(data)
                if whole := (n_bytes + len(data)) // MB - n_bytes // MB:
                    self.advance(whole, source.path.name)
                n_bytes += len(data)

            yield from parse_text(source, self.leniency, tally, self.parsers, self.ahead, observe)
