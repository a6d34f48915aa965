"""Writing a Criteo store. The reference and the optimized implementation both use this.

`labels` (N,), `dense` (N, 13) and `ids` (N, 26) hold the splits one after the other. `vocabulary/ids` and
`vocabulary/counts` hold each column's kept raw ids in the order of their indices, column after column.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.rows import FIRST_INDEX, N_DENSE, N_IDS, UNKNOWN_INDEX, Rows, Tally
from fastexp.datasets.criteo.settings import Plan, Settings
from fastexp.datasets.splits import SPLITS, n_held_out
from fastexp.storage.background import Run
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import InputError, listing


class ColumnVocabulary(NamedTuple):
    ids: NDArray[np.uint32]
    counts: NDArray[np.uint32]  # saturating at 2³² − 1
    n_distinct: int  # before the frequency threshold is applied


class Output:
    def __init__(self, store: StoreWriter, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._arrays = (
            store.array("labels", np.int8),
            store.array("dense", np.float32, (N_DENSE,)),
            store.array("ids", np.uint32, (N_IDS,)),
        )
        self._unknown: Counter[str] = Counter()
        self._largest_ids = np.zeros(N_IDS, np.uint32)
        self._lock = Lock()

    def append(self, split: str, rows: Rows, run: Run = operator.call) -> None:
        for array, values in zip(self._arrays, rows, strict=True):
            array.append(np.asarray(values), run)
        run(self._tally, split, rows.ids)

    def _tally(self, split: str, ids: NDArray[np.uint32]) -> None:
        if self._settings.encoding.remap:
            n_unknown = int(np.count_nonzero(ids == UNKNOWN_INDEX))
            with self._lock:
                self._unknown[split] += n_unknown
        else:
            largest = ids.max(0, initial=0)
            with self._lock:
                np.maximum(self._largest_ids, largest, out=self._largest_ids)

    def finish(
        self, sources: Sequence[Source], tallies: Sequence[Tally], plan: Plan, vocabulary: Sequence[ColumnVocabulary]
    ) -> dict[str, int]:
        """Write the vocabulary and the metadata, and return the number of rows in each split."""
        store, encoding = self._store, self._settings.encoding
        store.notes += [note for s, tally in zip(sources, tallies, strict=True) for note in describe_tally(s, tally)]
        sizes = {split: len(rows) for split, rows in plan.rows.items()}
        if not sizes["train"]:
            files = ", ".join(f"{s.path} has {tally.rows:,}" for s, tally in zip(sources, tallies, strict=True))
            raise InputError(" ".join([f"There are no rows to train on: {files}.", *store.notes]))

        for name in ("ids", "counts"):
            array = store.array(f"vocabulary/{name}", np.uint32)
            for column in vocabulary:
                array.append(getattr(column, name))
        if encoding.remap:
            table_sizes = [FIRST_INDEX + len(column.ids) for column in vocabulary]
            n_distinct = store.origin["n_distinct"] = sum(column.n_distinct for column in vocabulary)
            unknown = (f"{self._unknown[s] / (N_IDS * size):.1%} of {s}" for s, size in sizes.items() if size)
            store.facts.append(
                f"The tables keep {sum(table_sizes):,} rows, for {n_distinct:,} distinct ids. "
                f"Rare or unknown ids: {', '.join(unknown)}."
            )
        else:
            table_sizes = [encoding.id_modulus or largest + 1 for largest in self._largest_ids.tolist()]
        if encoding.dense_transform is None:
            store.facts.append("The dense values are already transformed, and are kept as they are.")

        if len(sources) > 1:
            used = {split: [sources[file].path.name for file, _ in plan.pieces(split)] for split in SPLITS}
            store.facts.append("; ".join(f"{split}: {listing(names)}" for split, names in used.items() if names) + ".")
        day_rows = [0] * len(sources)
        for file, rows in (piece for split in SPLITS for piece in plan.pieces(split)):
            day_rows[file] += len(rows)
        store.origin.update(stems=[source.stem for source in sources], rows=day_rows, train_rows=sizes["train"])
        if not sizes["val"] and sizes["train"] > 1:
            sizes["val"] = n_held_out(sizes["train"])
            sizes["train"] -= sizes["val"]
            store.notes.append(
                f"No rows are set aside for validation, so the last {sizes['val']:,} training rows are held out. "
                "The vocabulary has seen them."
            )
        store.info.update(table_sizes=table_sizes, encoding=asdict(encoding), sizes=sizes)
        return {split: size for split, size in sizes.items() if size}


def describe_tally(source: Source, tally: Tally) -> list[str]:
    problems = [
        (tally.blank, "blank line(s) skipped"),
        (tally.trimmed, "line(s) with trimmed tabs read as having empty ids"),
        (tally.bad, f"bad row(s) skipped, the first at {tally.first_bad}"),
    ]
    return [f"{source.path.name}: {count:,} {text}." for count, text in problems if count]
