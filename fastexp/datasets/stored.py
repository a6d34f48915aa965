"""What every built-in dataset shares: demo data, finding a store by content, building it once, and its cost."""

import inspect
import time
from abc import ABC, abstractmethod
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from fastexp.datasets.files import optional_path
from fastexp.protocols import Prepared
from fastexp.storage import cache
from fastexp.storage.digests import Digests
from fastexp.storage.folders import create_once
from fastexp.storage.store import Store
from fastexp.storage.writer import StoreWriter
from fastexp.support.config_keys import flatten
from fastexp.support.errors import ArgumentError, InputError, check_range
from fastexp.support.files import check_format, digest_json
from fastexp.support.machine import default_cache_dir, usable_cores
from fastexp.support.memory import own_peak_rss_mb
from fastexp.support.terminal import log


class RawFiles(NamedTuple):
    by_role: dict[str, Path]
    """The role, not the name, tells a file's part in the store."""
    notes: list[str]
    listed: Any = None
    """What else the store follows from, such as the labels that the files' names give, as JSON."""


class StoredDataset(ABC):
    """`settings` are the subclass's arguments that shape the store. Each `builder` gets a store of its own."""

    kind: ClassVar[str]
    format: ClassVar[int]
    """Raise it when the same files and settings come to give another store, or when the demo data change."""

    def __init__(
        self,
        *,
        path: str | Path | None,
        store: str | Path | None,
        limit: int | None,
        cache_dir: str | Path | None,
        settings: dict[str, Any],
        builder: str | None = None,
        threads: int | None = None,
    ) -> None:
        check_range("limit", limit, at_least=1)
        check_range("threads", threads, at_least=1)
        if path is not None and store is not None:
            raise ArgumentError("store is for when the raw files are absent: set either it or the path, not both.")
        self.path = optional_path(path)
        self.limit = limit
        self._given_store = optional_path(store)
        self._cache_dir = optional_path(cache_dir or None) or default_cache_dir()
        self._threads = threads or usable_cores()
        self._digests = Digests(self._cache_dir / cache.DIGESTS)
        self._settings = settings
        self._builder = builder
        self._built = False

    @abstractmethod
    def _write_demo(self, folder: Path) -> None: ...

    @property
    def _demo_settings(self) -> Any:
        """What the demo files follow from."""
        return self._settings

    @property
    def _default_settings(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in inspect.signature(type(self)).parameters.items()}

    @abstractmethod
    def _find_files(self, path: Path) -> RawFiles: ...

    def _read_ahead(self) -> float:
        """Work that precedes the store, perhaps before the files' digests are known. Returns its seconds."""
        return 0.0

    @abstractmethod
    def _fill(self, store: StoreWriter, files: dict[str, Path]) -> dict[str, int]:
        """Write the arrays and the info, and return the size of each split."""

    def is_prepared(self) -> bool:
        if self._given_store is not None:
            return True
        return self._digests.are_known(list(self._raw_files.by_role.values())) and self._cached_store.exists()

    def prepare(self) -> Prepared:
        manifest = self.store.manifest
        splits = {split: min(size, self.limit or size) for split, size in manifest["splits"].items()}

        def with_cut(digest: str) -> str:  # Only a given store can be larger than the limit.
            return digest if splits == manifest["splits"] else digest_json([digest, splits])

        return Prepared(
            fingerprint=with_cut(manifest["fingerprint"]),
            splits=splits,
            inputs=with_cut(manifest["inputs"]),
            store=str(self.store.path),
            time_s=manifest["time_s"],
            peak_rss_mb=manifest["peak_rss_mb"],
            cached=not self._built,
            synthetic=manifest["synthetic"],
            notes=[*([] if self._given_store else self._raw_files.notes), *manifest["notes"]],
            facts=manifest["facts"],
        )

    @cached_property
    def store(self) -> Store:
        if self._given_store is not None:
            return self._open_given(self._given_store)
        if not self.is_prepared():
            log.info(f"Preparing {self.path or 'synthetic demo data'}")
            earlier_s = self._read_ahead()
            self._built = create_once(self._cached_store, partial(self._build, earlier_s))
        return Store(self._cached_store)

    @cached_property
    def _raw_path(self) -> Path:
        if self.path is None:
            demo = self._cache_dir / cache.DEMO / f"{self.kind}-{digest_json([self.format, self._demo_settings])[:16]}"
            create_once(demo, self._write_demo)
            return demo
        if not self.path.exists():
            raise InputError(f"dataset.path does not exist: {self.path}")
        return self.path

    @cached_property
    def _raw_files(self) -> RawFiles:
        return self._find_files(self._raw_path)

    @cached_property
    def _inputs(self) -> str:
        files, _, listed = self._raw_files
        digests = dict(zip(files, self._digests.of_all(list(files.values())), strict=True))
        inputs = [self.format, digests, self._settings, self.limit, self.path is None]
        return digest_json(inputs if listed is None else [*inputs, listed])

    @property
    def _cached_store(self) -> Path:
        return (
            self._cache_dir / cache.STORES / f"{'-'.join(filter(None, [self.kind, self._builder, self._inputs]))}.zarr"
        )

    def _build(self, earlier_s: float, folder: Path) -> None:
        writer = StoreWriter(folder)
        start = time.perf_counter()
        splits = self._fill(writer, self._raw_files.by_role)
        writer.flush()
        self._digests.check_unchanged()
        writer.describe(
            kind=self.kind,
            kind_format=self.format,
            inputs=self._inputs,
            settings=self._settings,
            splits=splits,
            synthetic=self.path is None,
            made_from=self.path and str(self.path),
            time_s=earlier_s + writer.earlier_s + time.perf_counter() - start,
            peak_rss_mb=own_peak_rss_mb(),
        )

    def _open_given(self, path: Path) -> Store:
        """The store's own settings stand in for those left at their defaults. Any other must agree with it."""
        store = Store(path)
        if (kind := store.manifest.get("kind")) != self.kind:
            raise InputError(f"dataset.store: {path} holds {kind} data, not {self.kind} data.")
        check_format(path, store.manifest["kind_format"], self.format)
        built_with, defaults = flatten(store.manifest["settings"]), flatten(self._default_settings)
        for name, value in flatten(self._settings).items():
            if value not in (stored := built_with.get(name), defaults.get(name)):
                raise InputError(
                    f"dataset.{name} is {value}, but the store {path} was built with {stored}. "
                    "Leave the key out, or prepare the raw files again."
                )
        return store
