"""Turning a table's ids into 32-bit codes, so that the rest of the pipeline treats them as it does Criteo's."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from fastexp.datasets.criteo.in_numba.tables import Words
from fastexp.datasets.criteo.inputs.delimited import Cells, Piece
from fastexp.datasets.criteo.inputs.header import TableLayout
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.table import convert, read_blocks
from fastexp.datasets.criteo.rows import Leniency, RawRows, Tally
from fastexp.datasets.parallel import ordered_map
from fastexp.features.ids.interning import Interner
from fastexp.features.ids.strings import Strings


class Coder:
    """The missing id has code 0. Other codes depend on the timing of threads, and so never reach a store."""

    def __init__(self, n_columns: int) -> None:
        self._interners = [Interner() for _ in range(n_columns)]
        self._locks = [Lock() for _ in range(n_columns)]
        self._is_frozen = False
        for interner in self._interners:
            interner.add(pa.array([""]))

    def freeze(self, vocabulary: Sequence[Strings]) -> list[Words]:
        """Return the codes of each column's ids. From now on all others share one, so that memory stays flat."""
        self._is_frozen = True
        return [interner.add(ids) for interner, ids in zip(self._interners, vocabulary, strict=True)]

    def strings(self, column: int, codes: Words) -> Strings:
        return self._interners[column].strings(codes)

    def parse(
        self,
        source: Source,
        leniency: Leniency,
        tally: Tally,
        pool: Executor,
        ahead: int,
        observe: Callable[[Any], object] = len,
    ) -> Iterator[RawRows]:
        layout = source.layout
        assert isinstance(layout, TableLayout)

        def code(block: Piece | Cells) -> tuple[RawRows, Tally]:
            rows, own = convert(block, source.path, layout, leniency)
            codes = np.empty((len(rows.ids), own.rows), np.uint32)
            for out, ids, interner, lock in zip(codes, rows.ids, self._interners, self._locks, strict=True):
                with lock:
                    out[:] = interner.find(ids) if self._is_frozen else interner.add(ids)
            return RawRows(rows.labels, rows.dense, codes, np.zeros(own.rows, np.uint32)), own

        for rows, own in ordered_map(pool, code, read_blocks(source.path, layout, observe), ahead):
            tally.add(own)
            if own.rows:
                yield rows
