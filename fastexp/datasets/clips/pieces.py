"""Keeping extracted features on disk until all are there, so that a killed preparation loses little."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.storage.pieces import Made, Piece, Pieces
from fastexp.support.files import digest_json

MEAN_CLIPS = 32
ROOM_FOR_A_COPY = 1.25
"""The free space at which pieces outlast their copy, as a multiple of their size."""


class Extracted(NamedTuple):
    """A clip's features, or else what is wrong with it."""

    features: NDArray[Any] | None = None
    rate: int = 0
    problem: str = ""


class KeptClips:
    """Runs of consecutive clips, each a piece with their features. The caller locks `pieces`.

    A piece is named by its clips' `keys`, and ends where a key says so. Adding or removing a clip thus changes one.
    """

    def __init__(self, pieces: Pieces, keys: Sequence[str], n_mels: int, dtype: str) -> None:
        ends = [k for k, key in enumerate(keys, 1) if k == len(keys) or int(key, 16) % MEAN_CLIPS == 0]
        spans = list(map(range, [0, *ends], ends))
        self._order = [digest_json(keys[span.start : span.stop]) for span in spans]
        self._spans = dict(zip(self._order, spans, strict=True))  # Equal clips make a piece recur.
        self._pieces, self._n_mels, self._dtype = pieces, n_mels, dtype
        self._whole: dict[str, Piece] = {}
        self.n_kept, self.earlier_s = 0, 0.0
        """The clips that an earlier job extracted, and the seconds that it took."""

    def complete(self, extract: Callable[[list[int]], Iterator[Extracted]]) -> list[str]:
        """Have `extract` do the clips that lack features, by their numbers. Return every clip's problem, or ""."""
        wanted: dict[str, Sequence[int]] = {}
        for key, span in self._spans.items():
            lacking: Sequence[int] = span
            if kept := self._pieces.find(key):  # Its bad clips are tried again: their drive may have been away.
                lacking = [k for k, (_, _, problem) in zip(span, kept.facts["clips"], strict=True) if problem]
                self._whole[key] = kept
                self.n_kept += len(span) - len(lacking)
                self.earlier_s += kept.earlier_s
            if lacking:
                wanted[key] = lacking
        results = extract([k for lacking in wanted.values() for k in lacking])
        for key, lacking in wanted.items():
            clips: Iterable[Extracted] = islice(results, len(lacking))
            if kept := self._whole.get(key):
                clips = (next(results) if clip.problem else clip for clip in self._read(kept))
            self._whole[key] = self._pieces.make(key, partial(self._write, clips), kept.earlier_s if kept else 0)
        next(results, None)  # Lets its threads and its progress bar end.
        return [problem for key in self._order for _, _, problem in self._whole[key].facts["clips"]]

    def __iter__(self) -> Iterator[Extracted]:
        """Yield every clip. Unless the disk can hold the features twice, delete each piece once it is read."""
        n_bytes = sum(self._whole[key].path.stat().st_size for key in self._order)
        has_room = shutil.disk_usage(self._pieces.folder).free > ROOM_FOR_A_COPY * n_bytes
        n_uses = Counter(self._order)
        for key in self._order:
            yield from self._read(self._whole[key])
            n_uses[key] -= 1
            if not has_room and not n_uses[key]:
                self._pieces.delete(key)

    def delete(self) -> None:
        for key in self._spans:
            self._pieces.delete(key)

    def _read(self, piece: Piece) -> Iterator[Extracted]:
        with piece.path.open("rb") as file:
            for n_frames, rate, problem in piece.facts["clips"]:
                features = np.fromfile(file, self._dtype, n_frames * self._n_mels).reshape(-1, self._n_mels)
                yield Extracted(None if problem else features, rate, problem)

    def _write(self, results: Iterable[Extracted], path: Path) -> Made:
        clips, hasher = [], xxhash.xxh3_128()
        with path.open("wb") as file:
            for features, rate, problem in results:
                content = b"" if features is None else features.astype(self._dtype, copy=False).tobytes()
                file.write(content)
                hasher.update(content)
                clips.append((0 if features is None else len(features), rate, problem))
        return Made({"clips": clips}, {path: hasher.hexdigest()})
