"""The Criteo dataset."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from fastexp.datasets.criteo import reference
from fastexp.datasets.criteo.demo import write_demo
from fastexp.datasets.criteo.export import export_store
from fastexp.datasets.criteo.inputs.sources import find_sources, split_by_names, unlabelled
from fastexp.datasets.criteo.output import Output
from fastexp.datasets.criteo.rows import N_DENSE, N_IDS, NO_LABEL, Leniency
from fastexp.datasets.criteo.settings import DenseTransform, Encoding, Settings, are_fractions, check_split
from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.protocols import Side
from fastexp.storage import cache
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range

if TYPE_CHECKING:
    from fastexp.datasets.criteo.split import CriteoSplit


class CriteoDataset(StoredDataset):
    """Criteo click logs, with log-transformed dense features and ids mapped to embedding indices.

    A batch has `labels` (B,) float32, `dense` (B, 13) float32 and `ids` (B, 26) int64. `limit`, `store`, `cache_dir`
    and `threads` are the arguments of `StoredDataset`.

    Args:
        path: One text, Parquet or torchrec npy file, or a folder with one per day. None uses synthetic demo data.
        split: Fractions of the rows, or numbers of days, for training, validation and test. None trains on all days
            but the last, which is halved into validation and test. It splits a single file 8:1:1.
        frequency_threshold: Ids that occur less often in the training rows share index 1. One value, or one per column.
        id_modulus: Raw ids are first reduced modulo this, which caps the size of each embedding table.
        remap: Whether ids are mapped to contiguous indices. False keeps the raw ids and ignores the threshold.
        dense_transform: "log1p" is log(1 + max(x, 0)), "log_plus_3" is log(max(x + 3, 1)), and "torchrec" is
            log(x - the file's minimum + 2). None means "torchrec" if `compat` is set, and otherwise "log1p".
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
    split_facts = ("labels", "block_size")

    def __init__(
        self,
        path: str | Path | None = None,
        *,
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
    ) -> None:
        check_range("demo_rows", demo_rows, at_least=100, at_most=10_000_000)
        check_choice("impl", impl, get_args(Side))
        check_choice("compat", compat or "torchrec", ["torchrec"])
        check_choice("dense_transform", dense_transform or "log1p", get_args(DenseTransform))
        check_range("id_modulus", id_modulus, at_least=1, below=2**32)
        check_range("shuffle_seed", shuffle_seed, at_least=0, below=2**32)
        if separate_missing and (compat or not remap):
            raise ArgumentError("separate_missing cannot be combined with remap=false or compat=torchrec.")
        self.impl, self._demo_rows = impl, demo_rows
        self._thresholds = _thresholds(frequency_threshold)
        self._leniency = Leniency(empty_label_is_zero=compat is not None, skip_bad_rows=skip_bad_rows)
        self.backend_used = "python" if impl == "reference" else "numba"
        settings = {
            "split": _checked_split(split),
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
        super().__init__(
            path=path, store=store, limit=limit, cache_dir=cache_dir, settings=settings, builder=impl, threads=threads
        )

    @cached_property
    def info(self) -> dict[str, Any]:
        """The `table_sizes`, `n_dense`, `encoding` and `vocabulary` that the model and the task are built with."""
        stored = self.store.manifest["info"]
        facts = {"table_sizes": stored["table_sizes"], "encoding": stored["encoding"], "n_dense": N_DENSE}
        return {**facts, "vocabulary": self.store["vocabulary/ids"].read()}

    def open(self, split: str) -> CriteoSplit:
        """Return the split "train", "val" or "test"."""
        from fastexp.datasets.criteo.split import CriteoSplit  # It needs torch, and preparing does not.

        if self.store["labels"].read(0, 1)[0] == NO_LABEL:
            raise unlabelled(self.path or self.store.path)
        if "val" not in self.store.manifest["splits"]:
            raise InputError(f"{self.path or self.store.path} has too few rows to train and validate.")
        return CriteoSplit(self.store, split, self.limit)

    def export(self, folder: Path) -> None:
        """Write torchrec's three npy files for each day, and `vocabulary.csv`, into `folder`."""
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
        # torchrec also converts Kaggle's unlabelled test.txt, so compat allows a single unlabelled file.
        days, notes = find_sources(path, allow_unlabelled=self.settings["compat"] is not None)
        check_split(self.settings["split"], len(days))
        roles = {f"{k}/{day.named_split}/{n}": file for k, day in enumerate(days) for n, file in enumerate(day.paths)}
        return RawFiles(roles, notes, found=days)

    def read_ahead(self, files: RawFiles) -> float:
        """Parse the files into the cache, and return the seconds spent. The reference only checks that they fit."""
        if self.impl == "reference":
            reference.check_fits_in_memory(files.found, self.limit)
            return 0.0
        from fastexp.datasets.criteo.in_numba import pipeline, spool  # Reference runs must not load numba.

        pipeline.compile_kernels(with_shuffle=self.settings["shuffle"])
        start, folder = time.perf_counter(), self.cache_dir / cache.PARSED
        self._spools = spool.spool_all(files.found, self._leniency, folder, self.digests, self.threads)
        return time.perf_counter() - start + sum(made.earlier_s for made in self._spools)

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        """Write the vocabulary and the encoded rows to `store`, and return the number of rows in each split."""
        given, days = self.settings, files.found
        transform: Any = None if days[0].transformed else given["dense_transform"] or given["compat"] or "log1p"
        settings = Settings(
            Encoding(transform, given["separate_missing"], given["id_modulus"], given["remap"]),
            self._thresholds,
            given["split"] or split_by_names(days),
            given["shuffle_seed"] if given["shuffle"] else None,
            like_torchrec=given["compat"] is not None,
            limit=self.limit,
        )
        output = Output(store, settings)
        if self.impl == "reference":
            return reference.prepare(output, days, settings, self._leniency)
        from fastexp.datasets.criteo.in_numba import pipeline

        return pipeline.prepare(output, days, self._spools, settings, store.folder, self.threads)


def _thresholds(given: int | Sequence[int]) -> tuple[int, ...]:
    values = (given,) * N_IDS if isinstance(given, int) else tuple(given)
    if len(values) != N_IDS or any(type(value) is not int or not 0 <= value < 2**32 for value in values):
        raise ArgumentError(f"frequency_threshold must be a whole number from 0, or {N_IDS} of them; not {given}.")
    return values


def _checked_split(split: Sequence[float] | None) -> list[float] | None:
    if split is None:
        return None
    is_valid = len(split) == 3 and all(isinstance(part, int | float) and part >= 0 for part in split) and split[0] > 0
    if not is_valid or not (are_fractions(split) or all(isinstance(part, int) for part in split)):
        raise ArgumentError(
            f"split must be three fractions that add up to 1, or three numbers of days, for training (above 0), "
            f"validation and test; not {list(split)}."
        )
    return [float(part) for part in split] if are_fractions(split) else list(split)
