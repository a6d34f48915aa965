"""Keeping extracted features on disk until all are there, so that a killed preparation loses little."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.storage.receipts import read_receipt, write_receipt
from fastexp.support.files import digest_json, read_json

MEAN_CLIPS = 32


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
        spans = map(range, [0, *ends], ends)
        self._pieces = [(span, folder / f"{digest_json(keys[span.start : span.stop])}.json") for span in spans]
        self._n_mels, self._dtype = n_mels, dtype
        self.n_kept, self.earlier_s = 0, 0.0
        """The clips that an earlier job extracted, and the seconds that it took."""

    def complete(self, extract: Callable[[list[int]], Iterator[Extracted]]) -> list[str]:
        """Have `extract` do the clips of the missing pieces, by their numbers. Return every clip's problem, or ""."""
        missing = []
        for span, receipt in self._pieces:
            if kept := read_receipt(receipt):
                self.n_kept, self.earlier_s = self.n_kept + len(span), self.earlier_s + kept["time_s"]
            else:
                missing.append((span, receipt))
        results = extract([k for span, _ in missing for k in span])
        for span, receipt in missing:
            self._write(receipt, islice(results, len(span)))
        next(results, None)  # Lets its threads and its progress bar end.
        return [problem for _, receipt in self._pieces for _, _, problem in read_json(receipt)["clips"]]

    def drain(self) -> Iterator[Extracted]:
        """Yield every clip, and delete each piece once it is read, so that the disk never holds the features twice."""
        n_uses = Counter(receipt for _, receipt in self._pieces)
        for _, receipt in self._pieces:
            with receipt.with_suffix(".bin").open("rb") as file:
                for n_frames, rate, problem in read_json(receipt)["clips"]:
                    features = np.fromfile(file, self._dtype, n_frames * self._n_mels).reshape(-1, self._n_mels)
                    yield Extracted(None if problem else features, rate, problem)
            n_uses[receipt] -= 1
            if not n_uses[receipt]:
                receipt.unlink()
                receipt.with_suffix(".bin").unlink()

    def _write(self, receipt: Path, results: Iterator[Extracted]) -> None:
        start, clips, hasher = time.perf_counter(), [], xxhash.xxh3_128()
        with (path := receipt.with_suffix(".bin")).open("wb") as file:
            for features, rate, problem in results:
                content = b"" if features is None else features.astype(self._dtype, copy=False).tobytes()
                file.write(content)
                hasher.update(content)
                clips.append((0 if features is None else len(features), rate, problem))
        write_receipt(receipt, {path: hasher.hexdigest()}, time.perf_counter() - start, clips=clips)
