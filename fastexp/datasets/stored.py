"""What every built-in dataset shares: demo data, finding a store by content, building it once, and its cost."""

import inspect
import time
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from fastexp.protocols import Prepared
from fastexp.storage import Store, StoreWriter, create_once
from fastexp.support.errors import ArgumentError, InputError, check_range
from fastexp.support.files import check_format, digest_file, digest_json
from fastexp.support.machine import default_cache_dir
from fastexp.support.memory import own_peak_rss_mb
from fastexp.support.terminal import log


class RawFiles(NamedTuple):
    by_role: dict[str, Path]
    """The role, not the name, tells a file's part in the store."""
    notes: list[str]


class StoredDataset(ABC):
    """`settings` are the subclass's arguments that shape the store."""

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
    ) -> None:
        check_range("limit", limit, at_least=1)
        if path is not None and store is not None:
            raise ArgumentError("store is for when the raw files are absent: set either it or the path, not both.")
        self.path = None if path is None else Path(path).expanduser()
        self.limit = limit
        self._given_store = None if store is None else Path(store).expanduser()
        self._cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        self._settings = settings
        self._built = False

    @abstractmethod
    def _write_demo(self, folder: Path) -> None: ...

    @abstractmethod
    def _find_files(self, path: Path) -> RawFiles: ...

    @abstractmethod
    def _fill(self, store: StoreWriter, files: dict[str, Path]) -> dict[str, int]:
        """Write the arrays and the info, and return the size of each split."""

    def is_prepared(self) -> bool:
        return self._given_store is not None or self._cached_store.exists()

    def prepare(self) -> Prepared:
        manifest = self.store.manifest
        splits = {split: min(size, self.limit or size) for split, size in manifest["splits"].items()}
        cut = splits != manifest["splits"]  # Only a given store can be larger than the limit.
        return Prepared(
            fingerprint=digest_json([manifest["fingerprint"], splits]) if cut else manifest["fingerprint"],
            splits=splits,
            store=str(self.store.path),
            time_s=manifest["time_s"],
            peak_rss_mb=manifest["peak_rss_mb"],
            cached=not self._built,
            synthetic=manifest["synthetic"],
            notes=[*([] if self._given_store else self._raw_files.notes), *manifest["notes"]],
        )

    @cached_property
    def store(self) -> Store:
        if self._given_store is not None:
            return self._open_given(self._given_store)
        self._built = create_once(self._cached_store, self._build)
        return Store(self._cached_store)

    @cached_property
    def _raw_files(self) -> RawFiles:
        if self.path is None:
            demo = self._cache_dir / "demo" / f"{self.kind}-{digest_json([self.format, self._settings])[:16]}"
            create_once(demo, self._write_demo)
            return self._find_files(demo)
        if not self.path.exists():
            raise InputError(f"dataset.path does not exist: {self.path}")
        return self._find_files(self.path)

    @cached_property
    def _cached_store(self) -> Path:
        self._stamps_when_digested = self._stamps()
        digests = {role: digest_file(path) for role, path in self._raw_files.by_role.items()}
        key = digest_json([self.format, digests, self._settings, self.limit, self.path is None])
        return self._cache_dir / "stores" / f"{self.kind}-{key}.zarr"

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in self._raw_files.by_role.values()}

    def _build(self, folder: Path) -> None:
        log.info(f"Preparing {self.path or 'synthetic demo data'}")
        writer = StoreWriter(folder)
        start = time.perf_counter()
        splits = self._fill(writer, self._raw_files.by_role)
        for path, stamp in self._stamps().items():
            if stamp != self._stamps_when_digested[path]:
                raise InputError(f"{path} changed while it was being read. Run again once it is complete.")
        writer.close(
            kind=self.kind,
            kind_format=self.format,
            settings=self._settings,
            splits=splits,
            synthetic=self.path is None,
            time_s=time.perf_counter() - start,
            peak_rss_mb=own_peak_rss_mb(),
        )

    def _open_given(self, path: Path) -> Store:
        """The store's own settings stand in for those left at their defaults. Any other must agree with it."""
        store = Store(path)
        if (kind := store.manifest.get("kind")) != self.kind:
            raise InputError(f"dataset.store: {path} holds {kind} data, not {self.kind} data.")
        check_format(path, store.manifest["kind_format"], self.format)
        defaults = inspect.signature(type(self)).parameters
        for name, value in self._settings.items():
            if value not in (stored := store.manifest["settings"][name], defaults[name].default):
                raise InputError(
                    f"dataset.{name} is {value}, but the store {path} was built with {stored}. "
                    "Leave the key out, or prepare the raw files again."
                )
        return store
