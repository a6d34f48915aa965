"""The Criteo dataset."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from fastexp.datasets.click_logs.days import Day, find_days
from fastexp.datasets.click_logs.demo import write_demo
from fastexp.datasets.click_logs.export import export_store
from fastexp.datasets.click_logs.leaks import refuse_lists
from fastexp.datasets.click_logs.settings import (
    N_IDS,
    NO_LABEL,
    STANDARD_NAMES,
    Decimal,
    DenseTransform,
    Encoding,
    Leniency,
    Settings,
    are_fractions,
    check_split,
    checked_columns,
    checked_split,
    checked_thresholds,
    refuse_for_tables,
)
from fastexp.datasets.click_logs.sources import Source
from fastexp.datasets.splits import SPLITS, SplitKeys
from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.protocols import Side
from fastexp.storage import cache
from fastexp.storage.store import CACHE_GB
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range

if TYPE_CHECKING:
    from fastexp.datasets.click_logs.batches import CriteoSplit


class CriteoDataset(StoredDataset):
    """Click logs, Criteo's or any other, with log-transformed dense features and ids mapped to embedding indices.

    A batch has `labels` (B,) float32, `dense` (B, n_dense) float32 and `ids` (B, n_ids) int64. `limit`, `store`,
    `cache_dir`, `cache_gb`, `cluster` and `threads` are the arguments of `StoredDataset`.

    Args:
        path: One text, Parquet or torchrec npy file, or a folder with a file, or a folder of parts, for each day.
            None uses synthetic demo data.
        label: The name of the column of 0s and 1s. With it, any delimited or Parquet table is read by name. Without
            it, the layout is Criteo's: 13 integers and 26 hex ids.
        dense: The names of the columns of numbers.
        categorical: The names of the columns of ids, which are any strings or integers.
        multi_hot: The columns that hold several ids, each with its separator, or None for lists in Parquet or JSON
            Lines. Those that `categorical` does not name come after it. `ids` then has `info["bag_sizes"][k]` slots
            for column k, of which unused ones are -1.
        decimal: Whether numbers in such a table's text have a decimal "point" or "comma". None guesses.
        split: Fractions of the rows, or numbers of days, for training, validation and test. None obeys the splits
            that the data declares. Without any, it trains on all days but the last, which is halved into validation
            and test, and splits a single file 8:1:1.
        split_column: The column that says train, val or test, or that holds folds. None looks for it.
        val_folds, test_folds: The values of that column that validate and test. All other rows then train.
        ignore_columns: Columns that are to be neither read nor warned of.
        trusted_columns: Features to be used as they are, though they seem to determine the label or hold several ids.
        frequency_threshold: Ids that occur less often in the training rows share index 1. One value, or one per column.
        id_modulus: Raw ids are first reduced modulo this, which caps the size of each embedding table.
        remap: Whether ids are mapped to contiguous indices. False keeps the raw ids and ignores the threshold.
        dense_transform: "log1p" is log(1 + max(x, 0)), "log_plus_3" is log(max(x + 3, 1)), "torchrec" is
            log(x - the day's minimum + 2), "signed_log" is sign(x) log(1 + |x|), and "none" is x. None means "none" if
            the values seem transformed already, "torchrec" if `compat` is set, "signed_log" for named columns, and
            otherwise "log1p".
        separate_missing: If true, a missing id gets index 0 and a missing dense value -1. Otherwise both are read as 0.
        shuffle: Whether the training rows are stored in a random order.
        shuffle_seed: The seed of that order.
        skip_bad_rows: Whether malformed rows are skipped and counted. Otherwise the first one raises `InputError`.
        compat: "torchrec" reproduces the arrays of torchrec's preprocessing scripts.
        demo_rows: The number of synthetic rows, over four days, when `path` is None.
        impl: "reference" (plain Python, in memory) or "optimized" (numba, out of core). Each builds its own store,
            and their arrays are equal.
    """

    kind = "criteo"
    format = 2
    split_facts = ("labels", "block_size")

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        label: str | int | None = None,
        dense: Sequence[str | int] | None = None,
        categorical: Sequence[str | int] | None = None,
        decimal: Decimal | None = None,
        split: Sequence[float] | None = None,
        frequency_threshold: int | Sequence[int] = 3,
        id_modulus: int | None = None,
        remap: bool = True,
        dense_transform: DenseTransform | None = None,
        separate_missing: bool = False,
        shuffle: bool = False,
        shuffle_seed: int = 0,
        skip_bad_rows: bool = False,
        compat: Literal["torchrec"] | None = None,
        impl: Side = "optimized",
        limit: int | None = None,
        store: str | Path | None = None,
        cache_dir: str | Path | None = None,
        threads: int | None = None,
        demo_rows: int = 16_000,
        split_column: str | None = None,
        val_folds: Sequence[int | str] | None = None,
        test_folds: Sequence[int | str] | None = None,
        ignore_columns: Sequence[str] | None = None,
        trusted_columns: Sequence[str | int] | None = None,
        multi_hot: Mapping[str, str | None] | None = None,
        cache_gb: float = CACHE_GB,
        cluster: str | None = None,
    ) -> None:
        check_range("demo_rows", demo_rows, at_least=100, at_most=10_000_000)
        check_choice("impl", impl, get_args(Side))
        check_choice("compat", compat or "torchrec", ["torchrec"])
        check_choice("dense_transform", dense_transform or "log1p", get_args(DenseTransform))
        check_range("id_modulus", id_modulus, at_least=1, below=2**32)
        check_range("shuffle_seed", shuffle_seed, at_least=0, below=2**32)
        if separate_missing and (compat or not remap):
            raise ArgumentError("separate_missing cannot be combined with remap=false or compat=torchrec.")
        self._columns = checked_columns(label, dense, categorical, decimal, multi_hot)
        if self._columns:
            refuse_for_tables(id_modulus=id_modulus, remap=remap, compat=compat, dense_transform=dense_transform)
            others = [name for name in self._columns.names if name.upper() not in map(str.upper, STANDARD_NAMES)]
            if others and path is None and store is None:
                raise ArgumentError(f"path must be set, since the demo data has no column {others[0]}.")
        self._lacks_keys = self._columns is None and (label, dense, categorical) != (None, None, None)
        self.impl, self._demo_rows = impl, demo_rows
        n_ids = len(self._columns.categorical) if self._columns else N_IDS
        if store is not None and not isinstance(frequency_threshold, int):  # The store knows its columns.
            n_ids = len(frequency_threshold)
        self._thresholds = checked_thresholds(frequency_threshold, n_ids)
        self._leniency = Leniency(empty_label_is_zero=compat is not None, skip_bad_rows=skip_bad_rows)
        self.backend_used = "python" if impl == "reference" else "numba"
        settings = {
            "split": checked_split(split),
            "frequency_threshold": frequency_threshold if isinstance(frequency_threshold, int) else [*self._thresholds],
            "id_modulus": id_modulus,
            "remap": remap,
            "dense_transform": dense_transform,
            "separate_missing": separate_missing,
            "shuffle": shuffle,
            "shuffle_seed": shuffle_seed,
            "skip_bad_rows": skip_bad_rows,
            "compat": compat,
        }
        if self._columns:
            settings |= self._columns.to_json()
        self._split_keys = SplitKeys(split_column, val_folds, test_folds, ignore_columns)
        self._trusted = [str(name) for name in trusted_columns or ()]
        settings = json.loads(json.dumps(settings | asdict(self._split_keys) | {"trusted_columns": trusted_columns}))
        super().__init__(
            path=path,
            store=store,
            limit=limit,
            cache_dir=cache_dir,
            settings=settings,
            builder=impl,
            threads=threads,
            cache_gb=cache_gb,
            cluster=cluster if impl == "optimized" else None,
        )

    @cached_property
    def info(self) -> dict[str, Any]:
        """The `table_sizes`, `n_dense`, `encoding` and `vocabulary` that the model and the task are built with."""
        stored = self.store.manifest["info"]
        facts = {
            "table_sizes": stored["table_sizes"],
            "encoding": stored["encoding"],
            "n_dense": self.store["dense"].shape[1],
        }
        if "bag_sizes" in stored:
            facts["bag_sizes"] = stored["bag_sizes"]
        return {**facts, "vocabulary": self.store["vocabulary/ids"].read()}

    def open(self, split: str) -> CriteoSplit:
        """Return the split "train", "val" or "test"."""
        from fastexp.datasets.click_logs.batches import CriteoSplit  # It needs torch, and preparing does not.

        if self.store["labels"].read(0, 1)[0] == NO_LABEL:
            raise InputError(f"{self.path or self.store.path} is unlabelled, so it cannot be trained on.")
        if "val" not in self.store.manifest["splits"]:
            raise InputError(f"{self.path or self.store.path} has too few rows to train and validate.")
        return CriteoSplit(self.store, split, self.limit)

    def export(self, folder: Path) -> None:
        """Write torchrec's three npy files for each day, and `vocabulary.csv`, into `folder`."""
        if "bag_sizes" in self.info:
            raise InputError(
                "export writes torchrec's files, which have one id in each column, but these are multi-hot."
            )
        if self.path is not None:
            raw_folder = self.path if self.path.is_dir() else self.path.parent
            if folder.resolve() == raw_folder.resolve():
                raise InputError(f"export is {folder}, which holds the raw files. Choose another folder.")
        stems = self.store.manifest["origin"]["stems"] if self.given_store else [d.stem for d in self.raw_files.found]
        export_store(self.store, stems, folder)

    @property
    def demo_settings(self) -> int:
        return self._demo_rows

    def write_demo(self, folder: Path) -> None:
        """Write a few days of synthetic click logs into `folder`."""
        write_demo(folder, self._demo_rows)

    def find_files(self, path: Path) -> RawFiles:
        """List the click logs at `path`, in day order."""
        given = self.settings
        days, notes = find_days(
            path,
            self._columns,
            self._split_keys,
            allow_unlabelled=given["compat"] is not None,  # torchrec also converts Kaggle's unlabelled test.txt.
            parts_are_days=given["split"] is not None and not are_fractions(given["split"]),
        )
        if self._lacks_keys:
            raise InputError("Set dataset.label, and dataset.dense or dataset.categorical; or none of them.")
        if _declared_split(days) and given["split"] not in (None, _declared_split(days)):
            raise InputError(f"dataset.split cannot be set, since {path} declares its own splits.")
        check_split(given["split"], len(days))
        roles = {f"{k}/{day.split}/{n}": file for k, day in enumerate(days) for n, file in enumerate(day.files)}
        return RawFiles(roles, notes, found=days)

    def read_ahead(self, files: RawFiles) -> float:
        """Parse Criteo's files into the cache, and return the seconds spent. The reference checks that they fit."""
        sources = [part for day in files.found for part in day.parts]
        if self._columns:
            refuse_lists(sources[0], self._trusted)
        if self.impl == "reference":
            from fastexp.datasets.click_logs import reference

            reference.check_fits_in_memory(sources, self.limit)
            return 0.0
        from fastexp.datasets.click_logs.in_numba import pipeline  # Reference runs must not load numba.

        pipeline.compile_kernels(with_shuffle=self.settings["shuffle"], for_tables=self._columns is not None)
        start, own = time.perf_counter(), pipeline.Pipeline(self._leniency, self.digests, self.threads, self.workers)
        # A table's spools lie in the store's folder, whose name needs the digests.
        self._spools = [] if self._columns else own.spool(sources, self.cache_dir / cache.PARSED)
        return time.perf_counter() - start + sum(made.earlier_s for made in self._spools)

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        """Write the vocabulary and the encoded rows to `store`, and return the number of rows in each split."""
        # These load Arrow, which a run whose store exists does not need.
        from fastexp.datasets.click_logs import reference
        from fastexp.datasets.click_logs.output import Output

        given, days = self.settings, files.found
        sources = [part for day in days for part in day.parts]
        settings = Settings(
            self._encoding(sources, store.facts),
            self._thresholds,
            given["split"] or _declared_split(days),
            given["shuffle_seed"] if given["shuffle"] else None,
            like_torchrec=given["compat"] is not None,
            limit=self.limit,
            files_per_day=tuple(len(day.parts) for day in days),
            is_declared=_declared_split(days) is not None,
        )
        output = Output(store, settings, days, self._split_keys, self._trusted)
        if self.impl == "reference":
            return reference.prepare(output, sources, settings, self._leniency)
        from fastexp.datasets.click_logs.in_numba import pipeline

        own = pipeline.Pipeline(self._leniency, self.digests, self.threads, self.workers)
        return own.prepare(output, sources, self._spools, settings, store.folder)

    def _encoding(self, sources: Sequence[Source], facts: list[str]) -> Encoding:
        """Settle the dense transform, and add to `facts` what was guessed."""
        given, chosen = self.settings, self.settings["dense_transform"]
        seem_transformed = any(source.is_transformed for source in sources)
        if self._columns and self._columns.dense and chosen is None:
            from fastexp.datasets.click_logs import blocks

            seem_transformed = blocks.seem_transformed(sources)
            if not seem_transformed:
                chosen = "signed_log"
                facts.append(
                    "The dense values seem raw, so they get signed_log. dataset.dense_transform=none keeps them."
                )
        # torchrec's npy files are transformed by definition, and its transform is for integers.
        if seem_transformed and chosen not in (None, "none") and (len(sources[0].paths) > 1 or chosen == "torchrec"):
            facts.append(
                f"The dense values are already transformed, so dataset.dense_transform={chosen} is not applied."
            )
            chosen = "none"
        if seem_transformed and chosen is None:
            facts.append(
                "The dense values seem already transformed, and are kept. dataset.dense_transform overrides that."
            )
            chosen = "none"
        transform: Any = None if chosen == "none" else chosen or given["compat"] or "log1p"
        against_guess = self._columns is None and seem_transformed != (transform is None)
        return Encoding(
            transform, given["separate_missing"], given["id_modulus"], given["remap"], self._columns, against_guess
        )


def _declared_split(days: Sequence[Day]) -> list[int] | None:
    """Return the number of days in each split, if the data declares any for validation or test."""
    counts = [sum((day.split or "train") == split for day in days) for split in SPLITS]
    return counts if sum(counts[1:]) else None
