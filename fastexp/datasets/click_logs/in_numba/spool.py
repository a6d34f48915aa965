"""A disk cache of parsed rows, keyed by the raw file's content, so that no file is parsed twice.

A spool is one file of blocks, each holding the four arrays of `RawRows` end to end.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from io import FileIO
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.datasets.click_logs.in_numba.encoder import Slots
from fastexp.datasets.click_logs.in_numba.parser import parse
from fastexp.datasets.click_logs.settings import PADDING, BagSizes, Encoding, Leniency, RawRows, Tally, slots_of
from fastexp.datasets.click_logs.sources import Source
from fastexp.features.ids.interning import Interner
from fastexp.storage.digests import Digests
from fastexp.storage.pieces import Made, Pieces
from fastexp.storage.writer import in_background, write_at
from fastexp.support.errors import InputError
from fastexp.support.files import digest_json
from fastexp.support.memory import keep_freed_memory
from fastexp.support.terminal import log, progress

FORMAT = 2
MB = 1 << 20


class Shape(NamedTuple):
    n_dense: int
    n_ids: int
    has_floats: bool
    bag_sizes: BagSizes

    @classmethod
    def of(cls, source: Source, bag_sizes: Sequence[int]) -> "Shape":
        n_ids = sum(bag_sizes) or len(source.columns.categorical)
        return cls(len(source.columns.dense), n_ids, source.has_floats, tuple(bag_sizes))

    @property
    def row_bytes(self) -> int:
        return 4 * (self.n_dense + self.n_ids + 1) + 1


class SpoolPiece(NamedTuple):
    """Some rows of one block."""

    spool: "Spool"
    offset: int
    block_rows: int
    shape: Shape
    rows: slice
    codes: NDArray[np.uint32] | None = None
    """For a spool with codes of its own: the common code for each, in the column that is read."""

    def read(self) -> RawRows:
        n, shape = self.block_rows, self.shape
        with FileIO(self.spool.path) as file:
            data = _fill(file, self.offset, np.empty(n * shape.row_bytes, np.uint8))
        words = data[:-n].view("<u4")
        dense = words[: shape.n_dense * n].view("<f4" if shape.has_floats else "<i4").reshape(n, shape.n_dense)
        ids = words[shape.n_dense * n : -n].reshape(shape.n_ids, n)
        return RawRows(data[-n:].view(np.int8), dense, ids, words[-n:], shape.bag_sizes).select(self.rows)

    @property
    def n_rows(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def read_slots(self, column: int, encoding: Encoding) -> Slots:
        shape = self.shape
        slots = slots_of(shape.bag_sizes)[column] if shape.bag_sizes else slice(column, column + 1)
        ids = self._words(shape.n_dense + slots.start, slots.stop - slots.start)[:, self.rows]
        if self.codes is not None:
            ids = np.where(ids == PADDING, ids, self.codes.take(ids, mode="clip"))
        missing = self._words(shape.n_dense + shape.n_ids, int(encoding.separate_missing))[:, self.rows]
        return Slots(ids, missing, column, encoding)

    def read_without_ids(self) -> tuple[NDArray[np.int8], NDArray[Any]]:
        """Return the labels and the dense values."""
        n, shape = self.block_rows, self.shape
        dense = self._words(0, shape.n_dense).view("<f4" if shape.has_floats else "<i4").reshape(n, shape.n_dense)
        with FileIO(self.spool.path) as file:
            return _fill(file, self.offset + n * (shape.row_bytes - 1), np.empty(n, np.int8))[self.rows], dense[
                self.rows
            ]

    def _words(self, first: int, count: int) -> NDArray[np.uint32]:
        """Read part of the block, which is measured in words for each row."""
        words = np.empty((count, self.block_rows), "<u4")
        if count:
            with FileIO(self.spool.path) as file:
                _fill(file, self.offset + 4 * first * self.block_rows, words)
        return words


def read_ids(pieces: Sequence[SpoolPiece], column: int) -> NDArray[np.uint32]:
    """Read one column's ids from pieces of one spool. After the last column comes `missing_ids`."""
    ids, at = np.empty(sum(piece.rows.stop - piece.rows.start for piece in pieces), "<u4"), 0
    with FileIO(pieces[0].spool.path) as file:
        for _, offset, block_rows, shape, rows, _ in pieces:
            place = offset + 4 * ((shape.n_dense + column) * block_rows + rows.start)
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
    shapes: list[Shape]
    earlier_s: float = 0.0  # the seconds that parsing took, if an earlier job did it

    def pieces(self, rows: range) -> Iterator[SpoolPiece]:
        start = offset = 0
        for n, shape in zip(self.block_rows, self.shapes, strict=True):
            if start < rows.stop and start + n > rows.start:
                own = slice(max(rows.start - start, 0), min(rows.stop - start, n))
                yield SpoolPiece(self, offset, n, shape, own)
            start, offset = start + n, offset + n * shape.row_bytes


def spool_all(
    sources: Sequence[Source],
    leniency: Leniency,
    folder: Path,
    digests: Digests,
    threads: int,
    interners: Sequence[Interner] = (),
) -> list[Spool]:
    """Return a spool for each source. Decompression is serial, so several files are read at once, into one pool.

    Tables need `interners`. Their spools mean nothing without those, so `folder` must then be a fresh one.
    """
    keep_freed_memory()
    n_readers = min(threads, len(sources))
    with (
        progress("Parsing, MB", sum(source.n_bytes for source in sources) // MB) as advance,
        ThreadPoolExecutor(threads) as parsers,
        ThreadPoolExecutor(n_readers) as readers,
    ):
        ahead = threads // n_readers + 1
        spooler = _Spooler(
            leniency, Pieces(folder, ".rows", n_readers), digests, interners, parsers, ahead, advance, Event()
        )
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
    kept: Pieces
    digests: Digests
    interners: Sequence[Interner]
    parsers: Executor
    ahead: int
    advance: Callable[[int, str], None]
    interrupted: Event

    def find_or_make(self, source: Source) -> Spool:
        sketch = self.digests.sketch(source.path)
        with self.kept.locked(sketch):
            piece = self.kept.find(self._key(source)) if all(map(self.digests.if_known, source.paths)) else None
            if piece:
                self.advance(source.n_bytes // MB, source.path.name)
            else:  # A file's digest, and so its key, comes with parsing it.
                piece = self.kept.make(sketch, partial(self._write, source))
        facts = piece.facts
        bag_sizes = facts["bag_sizes"] if source.has_bags else [()] * len(facts["block_rows"])
        shapes = [Shape.of(source, sizes) for sizes in bag_sizes]
        return Spool(piece.path, facts["block_rows"], Tally(**facts["tally"]), shapes, piece.earlier_s)

    def _key(self, source: Source) -> str:
        found = source.split_columns
        rows = found and [source.split, found.places, found.folds, found.default]
        return digest_json([FORMAT, [*map(self.digests.of, source.paths)], self.leniency, rows])

    def _write(self, source: Source, path: Path) -> Made:
        tally, hasher = Tally(), xxhash.xxh3_128()
        facts: dict[str, Any] = {"block_rows": [], "bag_sizes": []}
        offset = path.write_bytes(b"")
        with in_background(self.parsers, self.ahead - 1) as run:
            for rows in self._read(source, tally):
                if self.interrupted.is_set():
                    raise KeyboardInterrupt
                arrays = rows.dense, rows.ids, rows.missing_ids, rows.labels
                blocks = [np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data for array in arrays]
                run(write_at, path, offset, *blocks)
                for block in blocks:
                    hasher.update(block)
                facts["block_rows"].append(len(rows.labels))
                facts["bag_sizes"].append(rows.bag_sizes)
                offset += sum(array.nbytes for array in arrays)
        return Made(facts | {"tally": asdict(tally)}, {path: hasher.hexdigest()}, self._key(source))

    def _read(self, source: Source, tally: Tally) -> Iterator[RawRows]:
        n_bytes, how = 0, (self.leniency, tally, self.parsers, self.ahead, self.interners)

        def observe(data: memoryview) -> None:
            nonlocal n_bytes
            if whole := (n_bytes + len(data)) // MB - n_bytes // MB:
                self.advance(whole, source.path.name)
            n_bytes += len(data)

        if source.is_read_by_line:
            with self.digests.reading(source.path) as hasher:

                def hash_too(data: memoryview) -> None:
                    hasher.update(data)
                    observe(data)

                yield from parse(source, *how, hash_too)
        else:
            yield from parse(source, *how, observe)
        self.advance(source.n_bytes // MB - n_bytes // MB, source.path.name)
