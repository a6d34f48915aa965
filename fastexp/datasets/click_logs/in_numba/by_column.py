"""Preparing on a cluster: a task parses each file, and then a task counts each column.

So no worker holds more than the ids of one file, or the vocabulary of one column.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pyarrow as pa

from fastexp.datasets.click_logs.in_numba.encoder import encode_dense
from fastexp.datasets.click_logs.in_numba.spool import Spool, SpoolPiece, spool_all
from fastexp.datasets.click_logs.output import ColumnVocabulary
from fastexp.datasets.click_logs.settings import BagSizes, Encoding, Leniency, Rows, slots_of
from fastexp.datasets.click_logs.sources import Source
from fastexp.datasets.parallel import map_with_progress
from fastexp.features import IdVocabulary
from fastexp.features.ids.counting import Words, transpose
from fastexp.features.ids.interning import Interner
from fastexp.features.ids.strings import pack, unpack
from fastexp.storage.digests import Digests
from fastexp.support.errors import InputError


def spool_apart(
    sources: Sequence[Source], leniency: Leniency, folder: Path, digests: Digests, cluster: Executor
) -> list[Spool]:
    """Return a spool for each source. That of a table has codes of its own, whose ids lie beside it."""
    task, spools = partial(_spool, leniency, folder.resolve(), digests.folder.resolve()), []
    for spool, seen in map_with_progress("Parsing files", task, sources, cluster):
        spools.append(spool)
        digests.seen |= seen
    return spools


def _spool(leniency: Leniency, folder: Path, digests_folder: Path, source: Source) -> tuple[Spool, Any]:
    digests = Digests(digests_folder)
    interners = [] if source.is_criteos else [Interner(pa.array([""])) for _ in source.columns.categorical]
    if interners:  # No other task may find this spool, which means nothing without its ids.
        folder = Path(mkdtemp(dir=folder))
    (spool,) = spool_all([source], leniency, folder, digests, 1, interners)
    for column, interner in enumerate(interners):
        pack(interner.strings(np.arange(len(interner)))).tofile(_ids_file(spool, column))
    return spool, digests.seen


def _ids_file(spool: Spool, column: int) -> Path:
    return spool.path.with_name(f"ids-{column}")


@dataclass(frozen=True)
class Remapping:
    """For a table, whose spools each have codes of their own: writes each column's indices to a file in `folder`."""

    pieces: Sequence[SpoolPiece]
    n_fitted: int
    """The first so many pieces are counted."""
    encoding: Encoding
    bag_sizes: BagSizes
    folder: Path

    def remap(self, count: Callable[..., ColumnVocabulary], thresholds: Sequence[int], column: int) -> ColumnVocabulary:
        interner, codes = Interner(pa.array([""])), {}
        for spool in {piece.spool.path: piece.spool for piece in self.pieces}.values():
            codes[spool.path] = interner.add(unpack(np.fromfile(_ids_file(spool, column), np.uint8)))
        pieces = [piece._replace(codes=codes[piece.spool.path]) for piece in self.pieces]
        found = count(pieces[: self.n_fitted * self.encoding.remap], thresholds, self.encoding, column)
        look_up = partial(IdVocabulary([found.ids])._look_up, 0)
        with (self.folder / str(column)).open("wb") as file:
            for piece in pieces:
                file.write(piece.read_slots(column, self.encoding).indices(look_up, self._sizes[column]).data)
        return found._replace(ids=interner.strings(found.ids))

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(piece.n_rows for piece in self.pieces)]

    def rows(self, number: int, day_minimum: int) -> Rows:
        """Return the rows of one of the pieces."""
        piece, start = self.pieces[number], self._starts[number]
        by_slot: Words = np.empty((sum(self._sizes), piece.n_rows), np.uint32)
        for column, slots in enumerate(slots_of(self._sizes)):
            with (self.folder / str(column)).open("rb", buffering=0) as file:
                file.seek(4 * start * (slots.stop - slots.start))
                if file.readinto(by_slot[slots].data) != by_slot[slots].nbytes:
                    raise InputError(f"{file.name} was cut short while it was in use. Run again.")
        ids, (labels, dense) = np.empty(by_slot.shape[::-1], np.uint32), piece.read_without_ids()
        transpose(by_slot, ids)
        return Rows(labels, encode_dense(dense, self.encoding, day_minimum), ids)

    @property
    def _sizes(self) -> Sequence[int]:
        return self.bag_sizes or [1] * self.encoding.n_ids
