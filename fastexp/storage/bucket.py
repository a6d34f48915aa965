"""Stores in a bucket: publishing one, and reading it through a local cache of bounded size.

A published store is the same Zarr group. Its manifest also has a digest for each block of each file, so that a block
can be fetched and checked alone. In a store that was copied by other means, each file is one block.
"""

import json
import math
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from fastexp.support.errors import InputError, listing
from fastexp.support.files import digest_json, naming
from fastexp.support.terminal import log, progress
from fastexp.support.urls import REQUESTS_AT_ONCE

T = TypeVar("T")
METADATA_FILE, MANIFEST_ATTRIBUTE = "zarr.json", "fastexp"
UNFINISHED = ".fastexp-publishing"
ROW_BLOCK_BYTES, SHARD_BLOCK_BYTES, MOST_BLOCKS, DIGEST_CHARS = 1 << 17, 1 << 20, 1 << 19, 16


class StoreFile(NamedTuple):
    name: str
    """Relative to the store."""
    size: int
    digest: str
    is_shard: bool


def publish(store: Path, manifest: Mapping[str, Any], files: Sequence[StoreFile], url: Any) -> None:
    """Upload a store. Its root's metadata goes last, and without that nothing opens it."""
    present = {path.relative_to(url).as_posix(): path for path in url.list_all()}
    if METADATA_FILE in present:
        with suppress(ValueError, LookupError):
            theirs = json.loads(present[METADATA_FILE].read_bytes())["attributes"][MANIFEST_ATTRIBUTE]
            if theirs["fingerprint"] == manifest["fingerprint"] and all(file.name in present for file in files):
                log.info(f"{url} holds this store already.")
                return
    claim = manifest["fingerprint"].encode()
    if present and (UNFINISHED not in present or present[UNFINISHED].read_bytes() != claim):
        raise InputError(f"publish: {url} already holds {listing(sorted(present), 3)}. Choose another URL.")
    (url / UNFINISHED).write_bytes(claim)

    least = 1 << (sum(file.size for file in files) // MOST_BLOCKS).bit_length()  # So that the manifest stays small.

    def upload(file: StoreFile) -> tuple[int, str]:
        content = (store / file.name).read_bytes()
        if xxh3_128_hexdigest(content) != file.digest:
            raise InputError(f"The store {store} is damaged: {file.name} has changed since it was written.")
        if file.name not in present:  # An object is whole or absent.
            (url / file.name).write_bytes(content)
        size, view = max(least, SHARD_BLOCK_BYTES if file.is_shard else ROW_BLOCK_BYTES), memoryview(content)
        return size, "".join(xxh3_128_hexdigest(view[k : k + size])[:DIGEST_CHARS] for k in range(0, len(view), size))

    blocks = {}
    with ThreadPoolExecutor(REQUESTS_AT_ONCE // 2) as pool, progress("Publishing files", len(files)) as advance:
        for file, digests in zip(files, pool.map(upload, files), strict=True):
            blocks[file.name] = digests
            advance(1, "")
    for document in store.glob(f"*/**/{METADATA_FILE}"):
        (url / document.relative_to(store).as_posix()).write_bytes(document.read_bytes())
    if (url.afresh() / UNFINISHED).read_bytes() != claim:
        raise InputError(f"publish: another store is being published to {url} at the same time. Choose another URL.")
    root = json.loads((store / METADATA_FILE).read_bytes())
    entries = {key: value for key, value in manifest.items() if key != "checksum"} | {"blocks": blocks}
    root["attributes"][MANIFEST_ATTRIBUTE] = entries | {"checksum": digest_json(entries)}
    (url / METADATA_FILE).write_bytes(json.dumps(root).encode())
    (url / UNFINISHED).unlink()
    log.info(f"Published {len(files):,} files. To train on them: dataset.store={url}")


Place = tuple[str, int]
"""A file's name, and the number of a block in it."""
KEPT_SHARE, AHEAD_SHARE, STALE_SHARE = 0.9, 0.7, 0.1
"""Of the cache: what an eviction leaves, what is fetched ahead, and what may pass before a block is claimed anew."""
MOST_AHEAD, PULLED_AT_ONCE = 2048, 16
QUIET_S, MOST_DELAY_S = 0.01, 0.2
"""A request that can wait starts when reading has paused. Its Python would otherwise take the GIL from the reader."""
IN_MEMORY_BYTES = 1 << 24
BLOCK_NAME = r"[0-9a-f]{32}-\d+-\d+"


class BlockStore:
    """The blocks of a store at a URL, in a folder that any processes may share. It may be forked or pickled.

    The folder never holds more than `limit` bytes. The blocks that were last asked for longest ago leave first.
    """

    def __init__(
        self, url: Any, files: Sequence[StoreFile], blocks: Mapping[str, Any], folder: Path, limit: int
    ) -> None:
        self._arguments = url, files, blocks, folder, limit
        self._url, self._blocks, self._folder, self._limit = url, blocks, folder, limit
        self.files = {file.name: file for file in files}
        self._pid = 0
        self._n_planned, self._busy_at = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _start_in_this_process(self) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._recent, self._under_way = OrderedDict[Place, bytes](), dict[Place, Future[Any]]()
            self._planned_at: dict[Place, int] = {}
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock, self._thread_lock = FileLock(self._folder / ".lock", thread_local=False), threading.Lock()

    def _block_bytes(self, name: str) -> int:
        return int(self._blocks[name][0]) if name in self._blocks else self.files[name].size

    def places(self, name: str, offset: int, n_bytes: int) -> list[Place]:
        size = self._block_bytes(name)
        return [(name, k) for k in range(offset // size, (offset + n_bytes - 1) // size + 1)]

    def read(self, name: str, offset: int, buffers: Sequence[Any], n_bytes: int) -> None:
        """Fill the buffers, which are contiguous, in turn."""
        self._start_in_this_process()
        self._busy_at = time.monotonic()
        size, places = self._block_bytes(name), self.places(name, offset, n_bytes)
        blocks = iter(self._get(places))
        rest = memoryview(next(blocks))[offset % size :]
        for buffer in buffers:
            free = memoryview(buffer).cast("B")
            while len(free):
                rest = rest or memoryview(next(blocks))
                n = min(len(free), len(rest))
                free[:n] = rest[:n]
                free, rest = free[n:], rest[n:]

    def _get(self, places: list[Place]) -> list[bytes]:
        found = {}
        for place in places:
            content = self._recent.pop(place, None) or self._on_disk(place)
            if content is None and (under_way := self._under_way.get(place)):
                wait([under_way])  # If it fails, the fetch below says why.
                content = self._on_disk(place)
            if content is not None:
                found[place] = content
        found |= self._fetch([place for place in places if place not in found])
        self._recent.update(found)
        while len(self._recent) > 2 and sum(map(len, self._recent.values())) > IN_MEMORY_BYTES:
            self._recent.popitem(last=False)
        return [found[place] for place in places]

    def _on_disk(self, place: Place) -> bytes | None:
        with suppress(FileNotFoundError):
            content = self._path(place).read_bytes()
            return content if self._is_whole(place, content) else None
        return None

    def _path(self, place: Place) -> Path:
        return self._folder / f"{self.files[place[0]].digest}-{self._block_bytes(place[0])}-{place[1]}"

    def _is_whole(self, place: Place, content: bytes) -> bool:
        name, k = place
        expected = self._blocks[name][1][k * DIGEST_CHARS :][:DIGEST_CHARS] if name in self._blocks else None
        return xxh3_128_hexdigest(content).startswith(expected or self.files[name].digest)

    def _fetch(self, places: list[Place]) -> dict[Place, bytes]:
        """Fetch, check and keep blocks, with one request for each run of them."""
        found = {}
        for run in _runs(places):
            (name, first), size = run[0], self._block_bytes(run[0][0])
            content = (self._url / name).fetch(first * size, min((first + len(run)) * size, self.files[name].size))
            for k, place in enumerate(run):
                found[place] = content[k * size : (k + 1) * size]
                if not self._is_whole(place, found[place]):
                    raise InputError(f"The store {self._url} is damaged: {name} has changed since it was written.")
            self._keep({self._path(place): found[place] for place in run})
        return found

    def _keep(self, blocks: Mapping[Path, bytes]) -> None:
        # The count goes up before the files are written, so a kill can only leave it too high, until the next eviction.
        n_bytes, counter = sum(map(len, blocks.values())), self._folder / ".bytes"
        if n_bytes > KEPT_SHARE * self._limit:
            return
        with self._thread_lock, self._lock, naming(self._folder):
            used = self._limit
            with suppress(FileNotFoundError, ValueError):
                used = int(counter.read_text())
            if used + n_bytes > self._limit:
                used = self._evict(int(KEPT_SHARE * self._limit) - n_bytes)
            counter.write_text(str(used + n_bytes))
            for path, content in blocks.items():
                path.write_bytes(content)  # A reader that sees only part of it finds the digest wrong.

    def _evict(self, target: int) -> int:
        """Remove the oldest blocks down to so many bytes, and return what is left."""
        with os.scandir(self._folder) as entries:
            found = sorted((x.stat().st_mtime_ns, x.stat().st_size, x.name) for x in entries if x.name[0] != ".")
        used = sum(size for _, size, _ in found)
        for _, size, name in found:
            if used <= target:
                break
            (self._folder / name).unlink()
            used -= size
        return used

    def _claim(self, places: list[Place], latest_start: float) -> None:
        """Mark the blocks as wanted now, and fetch those that are not there."""
        while time.monotonic() < min(self._busy_at + QUIET_S, latest_start):
            time.sleep(QUIET_S)
        missing = []
        for place in places:
            try:
                os.utime(self._path(place))
            except FileNotFoundError:
                missing.append(place)
        self._fetch(missing)

    def prefetching(
        self, batches: Iterable[T], places_of: Callable[[T], Iterable[Place]], *, share: float = 1, lag: int = 0
    ) -> Iterator[T]:
        """Yield the batches, while threads fetch the blocks of later ones, as far ahead as the cache allows.

        `share` is this reader's part of the cache. A batch is read by the time that `lag` more have been taken.
        """
        self._start_in_this_process()
        upcoming, budget = iter(batches), AHEAD_SHARE * share * self._limit
        ahead: deque[tuple[T, list[list[Place]]]] = deque()
        waiting: deque[tuple[int, list[Place]]] = deque()  # Runs that are not asked for yet, by their batch's number.
        asked: deque[tuple[int, int]] = deque()  # The batch and the bytes of each request.
        n_taken = n_bytes = 0
        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            while True:
                for _ in range(PULLED_AT_ONCE):
                    while waiting and n_bytes < budget:
                        number, run = waiting.popleft()
                        asked.append(
                            (number, self._ask(run, pool, can_wait=number > n_taken + lag) if number >= n_taken else 0)
                        )
                        n_bytes += asked[-1][1]
                    if ahead and (waiting or len(ahead) >= MOST_AHEAD):
                        break
                    for batch in islice(upcoming, 1):
                        ahead.append((batch, list(_runs(sorted(set(places_of(batch)))))))
                        waiting.extend((n_taken + len(ahead) - 1, run) for run in ahead[-1][1])
                if not ahead:
                    return
                n_planned, n_taken = self._n_planned, n_taken + 1
                yield ahead.popleft()[0]
                while asked and asked[0][0] < n_taken - lag:
                    n_bytes -= asked.popleft()[1]
                if self._n_planned != n_planned:  # An evaluation has gone through the cache meanwhile.
                    waiting = deque((n_taken + k, run) for k, (_, runs) in enumerate(ahead) for run in runs)
                    asked, n_bytes = deque(), 0
        finally:
            pool.shutdown(cancel_futures=True)

    def _ask(self, run: list[Place], pool: ThreadPoolExecutor, *, can_wait: bool) -> int:
        """Have a thread claim the blocks, unless that was done a moment ago. Return their bytes."""
        oldest = self._n_planned - STALE_SHARE * self._limit
        stale = (place for place in run if self._planned_at.get(place, -math.inf) < oldest)
        places = [place for place in stale if place not in self._under_way]
        if not places:
            return 0
        self._busy_at = time.monotonic()
        future = pool.submit(self._claim, places, self._busy_at + MOST_DELAY_S * can_wait)
        self._under_way |= dict.fromkeys(places, future)
        future.add_done_callback(lambda _: [self._under_way.pop(place, None) for place in places])
        n_bytes = min(len(places) * self._block_bytes(places[0][0]), self.files[places[0][0]].size)
        self._n_planned += n_bytes
        self._planned_at |= dict.fromkeys(places, self._n_planned)
        return n_bytes


def _runs(places: list[Place]) -> Iterator[list[Place]]:
    """Group ordered blocks into runs of neighbours."""
    for _, run in groupby(enumerate(places), lambda item: (item[1][0], item[1][1] - item[0])):
        yield [place for _, place in run]


class BucketFiles:
    """An array's files in a `BlockStore`, with the methods of `OpenFiles`."""

    def __init__(self, blocks: BlockStore, path_of: Callable[[int], Any]) -> None:
        self._blocks, self._path_of = blocks, path_of
        self._names: dict[int, str] = {}

    def _name(self, number: int) -> str:
        if number not in self._names:
            self._names[number] = self._path_of(number).relative_to(self._blocks._url).as_posix()
        return self._names[number]

    def read(self, number: int, offset: int, buffers: Sequence[Any], n_bytes: int) -> None:
        self._blocks.read(self._name(number), offset, buffers, n_bytes)

    def size(self, number: int) -> int:
        return self._blocks.files[self._name(number)].size

    def places(self, number: int, offset: int, n_bytes: int) -> list[Place]:
        return self._blocks.places(self._name(number), offset, n_bytes)
