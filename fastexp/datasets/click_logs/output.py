"""Writing a Criteo store. The reference and the optimized implementation both use this.

`labels` (N,), `dense` (N, n_dense) and `ids` (N, n_ids) hold the splits one after the other. `vocabulary/ids` and
`vocabulary/counts` hold each column's kept raw ids in the order of their indices, column after column. For a table,
`vocabulary/ids` is their text, as `features.ids.strings.pack` joins it. With multi-hot columns, `ids` has the
slots that `info["bag_sizes"]` counts for each column, and unused ones hold PADDING.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.click_logs.days import Day
from fastexp.datasets.click_logs.leaks import SAMPLED_ROWS, refuse_giveaways
from fastexp.datasets.click_logs.settings import (
    FIRST_INDEX,
    MAX_LOG,
    PADDING,
    UNKNOWN_INDEX,
    BagSizes,
    Encoding,
    Plan,
    Rows,
    Settings,
    Tally,
    slots_of,
)
from fastexp.datasets.click_logs.sources import Source
from fastexp.datasets.splits import SPLITS, SplitKeys, n_held_out, refuse_shared
from fastexp.features.ids.strings import pack
from fastexp.storage.digests import Digests
from fastexp.storage.writer import Run, StoreWriter
from fastexp.support.errors import InputError, listing


class ColumnVocabulary(NamedTuple):
    ids: Any  # uint32, or for a table Arrow's strings
    counts: NDArray[np.uint32]  # saturating at 2³² − 1
    n_distinct: int  # before the frequency threshold is applied


class Output:
    def __init__(
        self, store: StoreWriter, settings: Settings, days: Sequence[Day], keys: SplitKeys, trusted: Sequence[str]
    ) -> None:
        self._store, self._settings, self._days, self._keys, self._trusted = store, settings, days, keys, trusted
        self._sample: list[Rows] = []
        self._stride = 1
        self.bag_sizes: BagSizes = ()
        self._unknown: Counter[str] = Counter()
        self._padding: Counter[str] = Counter()
        self._largest_ids = np.zeros(settings.encoding.n_ids, np.uint32)
        self._lock = Lock()

    def plan(self, tallies: Sequence[Tally]) -> Plan:
        """Lay out the arrays, assign the rows to splits, and refuse copies of one file in two of them."""
        whole, encoding = Tally(), self._settings.encoding
        for tally in tallies:
            whole.add(tally)
        self.bag_sizes = tuple(whole.bag_sizes)
        self._first_slots = [slots.start for slots in slots_of(self.bag_sizes or [1] * encoding.n_ids)]
        self._arrays = (
            self._store.array("labels", np.int8, (), ("row",)),
            self._store.array("dense", np.float32, (encoding.n_dense,), ("row", "dense_column")),
            self._store.array("ids", np.uint32, (sum(self.bag_sizes) or encoding.n_ids,), ("row", "id_column")),
        )
        plan = Plan([tally.rows for tally in tallies], self._settings)
        sources = [part for day in self._days for part in day.parts]
        self._keys.check_found(plan.sizes)
        splits_of = {file: split for split in SPLITS for file, _ in plan.pieces(split)}  # The last, if it is divided.
        own = {(Digests.sketch(sources[file].paths[-1]), sources[file].path): file for file in splits_of}
        refuse_shared((sketch, splits_of[file], path) for (sketch, path), file in own.items())
        self._stride = len(plan.rows["train"]) // SAMPLED_ROWS + 1
        return plan

    def append(self, split: str, rows: Rows, run: Run = operator.call) -> None:
        if split == "train" and self._settings.encoding.columns:
            first = -len(self._arrays[0]) % self._stride
            own = slice(first, None, self._stride)
            self._sample.append(Rows(rows.labels[own].copy(), rows.dense[own].copy(), rows.ids[own, self._first_slots]))
        for array, values in zip(self._arrays, rows, strict=True):
            array.append(np.asarray(values), run)
        run(self._tally, split, rows.ids)

    def _tally(self, split: str, ids: NDArray[np.uint32]) -> None:
        if self._settings.encoding.remap:
            n_unknown = int(np.count_nonzero(ids == UNKNOWN_INDEX))
            n_unused = int(np.count_nonzero(ids == PADDING)) if self.bag_sizes else 0
            with self._lock:
                self._unknown[split] += n_unknown
                self._padding[split] += n_unused
        else:
            largest = ids.max(0, initial=0, where=ids != PADDING if self.bag_sizes else True)
            largest = np.maximum.reduceat(largest, self._first_slots)
            with self._lock:
                np.maximum(self._largest_ids, largest, out=self._largest_ids)

    def finish(
        self, sources: Sequence[Source], tallies: Sequence[Tally], plan: Plan, vocabulary: Sequence[ColumnVocabulary]
    ) -> dict[str, int]:
        """Write the vocabulary and the metadata, and return the number of rows in each split."""
        store, encoding = self._store, self._settings.encoding
        store.notes += [note for s, tally in zip(sources, tallies, strict=True) for note in tally.notes(s.path.name)]
        sizes = {split: len(rows) for split, rows in plan.rows.items()}
        if not sizes["train"]:
            files = ", ".join(f"{s.path} has {tally.rows:,}" for s, tally in zip(sources, tallies, strict=True))
            raise InputError(" ".join([f"There are no rows to train on: {files}.", *store.notes]))

        if encoding.columns:
            refuse_giveaways(
                Rows._make(map(np.concatenate, zip(*self._sample, strict=True))), encoding.columns, self._trusted
            )
        self._write_vocabulary(vocabulary)
        store.notes += _doubts_of_dense(tallies, encoding)
        if encoding.remap:
            table_sizes = [FIRST_INDEX + len(column.ids) for column in vocabulary]
            n_distinct = store.origin["n_distinct"] = sum(column.n_distinct for column in vocabulary)
            n_ids = {s: (sum(self.bag_sizes) or encoding.n_ids) * n - self._padding[s] for s, n in sizes.items() if n}
            unknown = (f"{self._unknown[split] / max(n, 1):.1%} of {split}" for split, n in n_ids.items())
            store.facts.append(
                f"The tables keep {sum(table_sizes):,} rows, for {n_distinct:,} distinct ids. "
                f"Rare or unknown ids: {', '.join(unknown)}."
            )
        else:
            table_sizes = [encoding.id_modulus or largest + 1 for largest in self._largest_ids.tolist()]

        day_of = [day for day, files in enumerate(plan.days) for _ in files]
        if len(self._days) > 1:
            used = {s: [*{self._days[day_of[file]].path.name: None for file, _ in plan.pieces(s)}] for s in SPLITS}
            store.facts.append("; ".join(f"{split}: {listing(names)}" for split, names in used.items() if names) + ".")
        day_rows = [0] * len(self._days)
        for file, rows in (piece for split in SPLITS for piece in plan.pieces(split)):
            day_rows[day_of[file]] += len(rows)
        store.origin.update(stems=[day.stem for day in self._days], rows=day_rows, train_rows=sizes["train"])
        if plan.holds_out:
            store.notes.append(
                f"There is no validation split, so the last {sizes['val']:,} training rows are held out."
            )
        elif not sizes["val"] and sizes["train"] > 1:
            sizes["val"] = n_held_out(sizes["train"])
            sizes["train"] -= sizes["val"]
            store.notes.append(
                f"No rows are set aside for validation, so the last {sizes['val']:,} training rows are held out. "
                "The vocabulary has seen them."
            )
        store.info.update(table_sizes=table_sizes, encoding=encoding.to_json(), sizes=sizes)
        if self.bag_sizes:
            store.info["bag_sizes"] = list(self.bag_sizes)
            store.facts.append(f"Each row has room for {sum(self.bag_sizes):,} ids, the largest bag of each column.")
        return {split: size for split, size in sizes.items() if size}

    def _write_vocabulary(self, vocabulary: Sequence[ColumnVocabulary]) -> None:
        columns = self._settings.encoding.columns
        ids = self._store.array("vocabulary/ids", np.uint8 if columns else np.uint32)
        counts = self._store.array("vocabulary/counts", np.uint32)
        for column in vocabulary:
            counts.append(column.counts)
            ids.append(pack(column.ids) if columns else column.ids)


def _doubts_of_dense(tallies: Sequence[Tally], encoding: Encoding) -> list[str]:
    n_negative, maximum = sum(tally.negative for tally in tallies), max(tally.maximum for tally in tallies)
    if encoding.dense_transform == "log1p" and n_negative:
        return [f"{n_negative:,} negative dense value(s) read as 0. dataset.dense_transform=signed_log keeps them."]
    if encoding.dense_transform is None and maximum > MAX_LOG:
        return [
            f"Dense values of up to {maximum:g} go to the model as they are. dataset.dense_transform can take logs."
        ]
    return []
