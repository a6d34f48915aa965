"""Keeping extracted features on disk until all are there, so that a killed preparation loses little."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.storage.receipts import read_receipt, write_receipt
from fastexp.support.files import digest_json, read_json

MEAN_CLIPS = 32
ROOM_FOR_A_COPY = 1.25
"""The free space at which pieces outlast their copy, as a multiple of their size."""


class Extracted(NamedTuple):
    """A clip's features, or else what is wrong with it."""

    features: NDArray[Any] | None = None
    rate: int = 0
    problem: str = ""


class Pieces:
    """Runs of consecutive clips, each a file of features with a receipt. The caller locks `folder`.

    A piece is named by its clips' `keys`, and ends where a key says so. Adding or removing a clip thus changes one.
    """

    def __init__(self, folder: Path, keys: Sequence[str], n_mels: int, dtype: str) -> None:
        ends = [k for k, key in enumerate(keys, 1) if k == len(keys) or int(key, 16) % MEAN_CLIPS == 0]
        spans = list(map(range, [0, *ends], ends))
        self._receipts = [folder / f"{digest_json(keys[span.start : span.stop])}.json" for span in spans]
        self._spans = dict(zip(self._receipts, spans, strict=True))  # Equal clips make a piece recur.
        self._folder, self._n_mels, self._dtype = folder, n_mels, dtype
        self.n_kept, self.earlier_s = 0, 0.0
        """The clips that an earlier job extracted, and the seconds that it took."""

    def complete(self, extract: Callable[[list[int]], Iterator[Extracted]]) -> list[str]:
        """Have `extract` do the clips that lack features, by their numbers. Return every clip's problem, or ""."""
        wanted: list[int] = []
        unfinished: dict[Path, dict[str, Any] | None] = {}
        for receipt, span in self._spans.items():
            lacking: Sequence[int] = span
            if kept := read_receipt(receipt):  # Its bad clips are tried again: their drive may have been away.
                lacking = [k for k, (_, _, problem) in zip(span, kept["clips"], strict=True) if problem]
                self.n_kept += len(span) - len(lacking)
                self.earlier_s += kept["time_s"]
            if lacking:
                unfinished[receipt] = kept
                wanted += lacking
        results = extract(wanted)
        for receipt, kept in unfinished.items():
            if kept:
                mended = (next(results) if clip.problem else clip for clip in self._read(receipt))
                self._write(receipt, mended, kept["time_s"])
            else:
                self._write(receipt, islice(results, len(self._spans[receipt])))
        next(results, None)  # Lets its threads and its progress bar end.
        return [problem for receipt in self._receipts for _, _, problem in read_json(receipt)["clips"]]

    def __iter__(self) -> Iterator[Extracted]:
        """Yield every clip. Unless the disk can hold the features twice, delete each piece once it is read."""
        n_bytes = sum(receipt.with_suffix(".bin").stat().st_size for receipt in self._receipts)
        has_room = shutil.disk_usage(self._folder).free > ROOM_FOR_A_COPY * n_bytes
        n_uses = Counter(self._receipts)
        for receipt in self._receipts:
            yield from self._read(receipt)
            n_uses[receipt] -= 1
            if not has_room and not n_uses[receipt]:
                _delete(receipt)

    def delete(self) -> None:
        for receipt in self._spans:
            _delete(receipt)

    def _read(self, receipt: Path) -> Iterator[Extracted]:
        with receipt.with_suffix(".bin").open("rb") as file:
            for n_frames, rate, problem in read_json(receipt)["clips"]:
                features = np.fromfile(file, self._dtype, n_frames * self._n_mels).reshape(-1, self._n_mels)
                yield Extracted(None if problem else features, rate, problem)

    def _write(self, receipt: Path, results: Iterable[Extracted], earlier_s: float = 0) -> None:
        start, clips, hasher = time.perf_counter(), [], xxhash.xxh3_128()
        with (partial := receipt.with_suffix(".partial")).open("wb") as file:  # `results` may read the old piece.
            for features, rate, problem in results:
                content = b"" if features is None else features.astype(self._dtype, copy=False).tobytes()
                file.write(content)
                hasher.update(content)
                clips.append((0 if features is None else len(features), rate, problem))
        path = partial.replace(receipt.with_suffix(".bin"))
        write_receipt(receipt, {path: hasher.hexdigest()}, earlier_s + time.perf_counter() - start, clips=clips)


def _delete(receipt: Path) -> None:
    receipt.unlink(missing_ok=True)
    receipt.with_suffix(".bin").unlink(missing_ok=True)
