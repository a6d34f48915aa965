"""The base class of datasets that convert raw files once, into a store in the cache."""

import inspect
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from fastexp.datasets.cluster import connected
from fastexp.datasets.files import optional_path
from fastexp.datasets.parallel import Workers, batched, map_with_progress
from fastexp.protocols import Prepared, Split
from fastexp.storage import cache
from fastexp.storage.cache import create_once
from fastexp.storage.digests import Digests
from fastexp.storage.reader import RowReader
from fastexp.storage.store import CACHE_GB, Store
from fastexp.storage.writer import RowWriter, StoreWriter
from fastexp.support.config_keys import flatten
from fastexp.support.errors import ArgumentError, InputError, check_range
from fastexp.support.files import check_format, digest_file, digest_json, naming
from fastexp.support.machine import default_cache_dir, usable_cores
from fastexp.support.memory import own_peak_rss_mb
from fastexp.support.outputs import refuse_url
from fastexp.support.sources import source_files
from fastexp.support.terminal import log
from fastexp.support.urls import REQUESTS_AT_ONCE, is_url, keeping_reads

__all__ = ["RawFiles", "RowReader", "RowWriter", "Store", "StoreWriter", "StoredDataset"]

MOST_TASKS = 1000


class RawFiles(NamedTuple):
    """The files that a store is built from, as `StoredDataset.find_files` returns them.

    Attributes:
        by_role: Each file under a name for its role, such as "train". The store is found by the roles and the files'
            contents, so moving or renaming a file does not rebuild it.
        notes: Warnings for the user, such as which files were ignored.
        listed: Anything else that the store depends on, as JSON, such as labels that were read from file names.
        found: Any object that `fill` needs. It does not affect which store is used.
    """

    by_role: dict[str, Path]
    notes: Sequence[str] = ()
    listed: Any = None
    found: Any = None


class StoredDataset(ABC):
    """A dataset that converts raw files into a Zarr store once, and reads batches from that store.

    A subclass sets `kind`, and implements `find_files`, `fill` and `open`. This class finds the store by the contents
    of the files, builds it atomically under a lock, and records what building it cost.

    Args:
        path: The raw file or folder. None uses the files that `write_demo` writes. For a URL, `find_files` gets an
            object with `Path`'s methods for finding files, and `open("rb")`.
        store: An existing store, or its URL, to use where the raw files are absent.
        limit: The most items in each split. `fill` and `open` must both respect it.
        cache_dir: Where stores are kept. None is the user's cache folder.
        threads: How many threads `fill` may use. None is one for each core.
        settings: The subclass's arguments that change the store's contents, as JSON.
        builder: A name for the code that fills the store, such as its `impl`. Each builder gets a store of its own.
        cache_gb: The most that the blocks of stores in buckets take in `cache_dir`.
        cluster: "local", or the address of a Dask scheduler. While a store is built, `workers` is then its executor.

    Attributes:
        kind: The start of the store's name, in letters, digits and underscores.
        format: Raise it when a library comes to give another store from the same files. An edit to the subclass's
            file, or to a module of yours that it imports, gives a new store by itself.
        split_facts: The attributes of the training split that a sampler may ask for. See `Dataset`.
    """

    kind: ClassVar[str]
    format: ClassVar[int] = 1
    split_facts: ClassVar[Collection[str]] = ()

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        store: str | Path | None = None,
        limit: int | None = None,
        cache_dir: str | Path | None = None,
        threads: int | None = None,
        settings: dict[str, Any] | None = None,
        builder: str | None = None,
        cache_gb: float = CACHE_GB,
        cluster: str | None = None,
    ) -> None:
        if not re.fullmatch(r"\w+", getattr(self, "kind", "")):
            raise InputError(f'{type(self).__name__} needs a class attribute such as kind = "my_data".')
        check_range("limit", limit, at_least=1)
        check_range("threads", threads, at_least=1)
        if path is not None and store is not None:
            raise ArgumentError("store is for when the raw files are absent: set either it or the path, not both.")
        self.path, self.limit, self.settings = optional_path(path), limit, settings or {}
        self.cache_dir = optional_path(cache_dir or None) or default_cache_dir()
        refuse_url("cache_dir", self.cache_dir)
        if cluster:  # Its workers have other working folders.
            self.path, self.cache_dir = self.path and self.path.absolute(), self.cache_dir.absolute()
        self.threads = threads or usable_cores()
        self.builder, self._cache_gb, self._cluster = builder, cache_gb, cluster
        self.workers: Workers = self.threads
        self.given_store = optional_path(store)
        self.digests = Digests(self.cache_dir / cache.DIGESTS)
        self._built = False

    @abstractmethod
    def find_files(self, path: Path) -> RawFiles:
        """List the raw files at `path`. Every run calls this, so it should not read their contents."""

    @abstractmethod
    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        """Write the arrays and `store.info`, and return the number of items in "train", "val" and perhaps "test"."""

    @abstractmethod
    def open(self, split: str) -> Split:
        """Return the split "train", "val" or "test", which reads its batches from `self.store`."""

    def write_demo(self, folder: Path) -> None:
        """Write synthetic raw files into `folder`, for runs that set no path. Optional."""
        raise InputError(f"dataset.path must be set: {type(self).__name__} has no demo data.")

    def read_ahead(self, files: RawFiles) -> float:
        """Do work that can precede the files' digests, such as parsing while hashing. Return its seconds. Optional."""
        return 0.0

    @property
    def info(self) -> Mapping[str, Any]:
        """What the model, loss and task may ask for by argument name. By default, what `fill` put in `store.info`."""
        return dict(self.store.manifest["info"])

    @property
    def demo_settings(self) -> Any:
        """What the demo files depend on, as JSON. By default, all of `settings`."""
        return self.settings

    @property
    def default_settings(self) -> dict[str, Any]:
        """The value of each setting that the user has left alone. By default, the constructor's defaults."""
        return {name: parameter.default for name, parameter in inspect.signature(type(self)).parameters.items()}

    def is_prepared(self) -> bool:
        """Return whether the store exists already."""
        if self.given_store is not None:
            return True
        is_read_only = self.cache_dir.exists() and not os.access(self.cache_dir, os.W_OK)  # It can learn no digest.
        if not is_read_only and not self.digests.are_known([*self.raw_files.by_role.values()]):
            return False
        return self._cached_store.exists()

    def prepare(self) -> Prepared:
        """Build the store unless it exists, and describe it."""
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
            notes=[*([] if self.given_store else self.raw_files.notes), *manifest["notes"]],
            facts=manifest["facts"],
        )

    @cached_property
    def store(self) -> Store:
        """The store, which is built on first use."""
        if not self.is_prepared():
            log.info(f"Preparing {self.path or 'synthetic demo data'}")
            cluster = connected(self._cluster, self.threads, self.cache_dir) if self._cluster else None
            with cluster or nullcontext(self.threads) as self.workers:
                with naming(self.cache_dir):
                    earlier_s = self.read_ahead(self.raw_files) + self._hash_files()
                self._built = create_once(self._cached_store, partial(self._build, earlier_s))
            self.workers = self.threads
        path, verify = self.given_store or self._cached_store, False if self._built else None
        store = Store(path, self.cache_dir, verify=verify, cache_gb=self._cache_gb)
        cache.hold(store.path, store)
        if self.given_store:
            self._check_given(store)
        return store

    def publish(self, url: str) -> None:
        """Upload the store to `url`, from where `store=url` reads it."""
        self.store.publish(url)

    def _hash_files(self) -> float:
        """Find the digests that are not known, side by side. Return the seconds spent."""
        start = time.perf_counter()
        unknown = [path for path in dict.fromkeys(self.raw_files.by_role.values()) if not self.digests.if_known(path)]
        workers = REQUESTS_AT_ONCE if any(map(is_url, unknown)) and not self._cluster else self.workers
        groups = list(batched(unknown, len(unknown) // MOST_TASKS + 1))
        for seen in map_with_progress("Hashing files", partial(_hashed, self.digests.folder), groups, workers):
            self.digests.seen |= seen
        return time.perf_counter() - start

    @cached_property
    def raw_path(self) -> Path:
        """`path`, or the folder of the demo files where none is set."""
        if self.path is None:
            digest = digest_json([self.format, self.demo_settings, *self._sources])
            demo = self.cache_dir / cache.DEMO / f"{self.kind}-{digest[:16]}"
            create_once(demo, self.write_demo)
            return demo
        if is_url(self.path) and self.path.is_dir():
            self.path.list_all()  # type: ignore[attr-defined]
        if not self.path.exists() and "{" not in self.path.name:  # Braces stand for several tar shards.
            raise InputError(f"dataset.path does not exist: {self.path}")
        return self.path

    @cached_property
    def raw_files(self) -> RawFiles:
        """What `find_files` returned."""
        with keeping_reads(self.digests.folder / "heads"):  # Such as a table's first lines, for the next run.
            return self.find_files(self.raw_path)

    @cached_property
    def _inputs(self) -> str:
        files, listed = self.raw_files.by_role, self.raw_files.listed
        digests = dict(zip(files, self.digests.of_all(list(files.values())), strict=True))
        return digest_json([self.format, digests, self.settings, self.limit, self.path is None, listed])

    @property
    def _cached_store(self) -> Path:
        digest = digest_json([self._inputs, *self._sources])
        return self.cache_dir / cache.STORES / f"{'-'.join(filter(None, [self.kind, self.builder, digest]))}.zarr"

    @cached_property
    def _sources(self) -> list[str]:
        """Digests of a user's subclass and of their modules that it imports, so that an edit gives a new store."""
        modules = [base.__module__ for base in type(self).__mro__ if issubclass(base, StoredDataset)]
        return [digest_file(file) for name in modules if not name.startswith("fastexp.") for file in source_files(name)]

    def _build(self, earlier_s: float, folder: Path) -> None:
        writer = StoreWriter(folder)
        start = time.perf_counter()
        splits = self.fill(writer, self.raw_files)
        if self.limit and max(splits.values()) > self.limit:
            raise InputError(f"dataset.limit is {self.limit}, but {type(self).__name__}.fill has ignored it.")
        writer.flush()
        self.digests.check_unchanged()
        writer.describe(
            kind=self.kind,
            kind_format=self.format,
            inputs=self._inputs,
            settings=self.settings,
            splits=splits,
            synthetic=self.path is None,
            made_from=self.path and str(self.path),
            time_s=earlier_s + writer.earlier_s + time.perf_counter() - start,
            peak_rss_mb=own_peak_rss_mb(),
        )

    def _check_given(self, store: Store) -> None:
        # The store's own settings stand in for those left at their defaults. Any other must agree with it.
        path = store.path
        if (kind := store.manifest.get("kind")) != self.kind:
            raise InputError(f"dataset.store: {path} holds {kind} data, not {self.kind} data.")
        check_format(path, store.manifest["kind_format"], self.format)
        built_with, defaults = flatten(store.manifest["settings"]), flatten(self.default_settings)
        for name, value in flatten(self.settings).items():
            stored = built_with.get(name, value if value is False else None)  # Format 1 leaves out some that are false.
            if value not in (stored, defaults.get(name)):
                raise InputError(
                    f"dataset.{name} is {value}, but the store {path} was built with {stored}. "
                    "Leave the key out, or prepare the raw files again."
                )


def _hashed(folder: Path, paths: list[Path]) -> Any:
    digests = Digests(folder)
    for path in paths:
        digests.of(path)
    return digests.seen
