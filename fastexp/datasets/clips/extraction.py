"""Extracting the log-mel features or waveforms of many clips, on several threads and in constant memory."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.datasets.audio import PAST_THE_END, BadAudio, decoded, read_header
from fastexp.datasets.clips.listing import Clip
from fastexp.datasets.parallel import Workers, map_with_progress
from fastexp.features import LogMel
from fastexp.storage.pieces import Made, Piece, Pieces
from fastexp.support.errors import InputError, itemised
from fastexp.support.files import digest_json
from fastexp.support.terminal import log
from fastexp.support.urls import REQUESTS_AT_ONCE


@dataclass(frozen=True)
class Waveform:
    """Takes the place of `LogMel`, with each sample as a frame of one band."""

    sample_rate: int
    n_mels = 1

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": "Waveform", "sample_rate": self.sample_rate}

    def blocks(self, audio: Any) -> Iterator[NDArray[np.float32]]:
        yield audio[:, : audio.shape[1]][..., None]


ClipFeatures = LogMel | Waveform


def extractor_of(settings: dict[str, Any]) -> ClipFeatures:
    arguments = {key: value for key, value in settings.items() if key != "name"}
    return Waveform(**arguments) if settings.get("name") == "Waveform" else LogMel(**arguments)


# Keeping extracted features on disk until all are there, so that a killed preparation loses little.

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

    def complete(self, clips: Sequence[Clip], features: ClipFeatures, workers: Workers) -> list[str]:
        """Extract the clips that lack features. Return every clip's problem, or ""."""
        task = partial(_complete_piece, self._pieces, features, self._dtype)
        items = [(key, clips[span.start : span.stop]) for key, span in self._spans.items()]
        done = map_with_progress("Extracting features, pieces", task, items, workers)
        for key, (piece, n_kept, earlier_s) in zip(self._spans, done, strict=True):
            self._whole[key] = piece
            self.n_kept, self.earlier_s = self.n_kept + n_kept, self.earlier_s + earlier_s
        return [problem for key in self._order for _, _, problem in self._whole[key].facts["clips"]]

    def __iter__(self) -> Iterator[Extracted]:
        """Yield every clip. Unless the disk can hold the features twice, delete each piece once it is read."""
        n_bytes = sum(self._whole[key].path.stat().st_size for key in self._order)
        has_room = shutil.disk_usage(self._pieces.folder).free > ROOM_FOR_A_COPY * n_bytes
        n_uses = Counter(self._order)
        for key in self._order:
            yield from _read(self._whole[key], self._n_mels, self._dtype)
            n_uses[key] -= 1
            if not has_room and not n_uses[key]:
                self._pieces.delete(key)

    def delete(self) -> None:
        for key in self._spans:
            self._pieces.delete(key)


def _complete_piece(
    pieces: Pieces, features: ClipFeatures, dtype: str, item: tuple[str, Sequence[Clip]]
) -> tuple[Piece, int, float]:
    """Return the whole piece, the clips that an earlier job had extracted, and the seconds that it took."""
    key, clips = item
    kept, results = pieces.find(key), map(partial(_extract, features), clips)
    n_kept = sum(not problem for _, _, problem in kept.facts["clips"]) if kept else 0
    if kept and n_kept == len(clips):
        return kept, n_kept, kept.earlier_s
    if kept:  # Its bad clips are tried again: their drive may have been away.
        earlier = zip(clips, _read(kept, features.n_mels, dtype), strict=True)
        results = (_extract(features, clip) if old.problem else old for clip, old in earlier)  # type: ignore[assignment]
    earlier_s = kept.earlier_s if kept else 0
    return pieces.make(key, partial(_write, results, dtype), earlier_s), n_kept, earlier_s


def _read(piece: Piece, n_mels: int, dtype: str) -> Iterator[Extracted]:
    with piece.path.open("rb") as file:
        for n_frames, rate, problem in piece.facts["clips"]:
            features = np.fromfile(file, dtype, n_frames * n_mels).reshape(-1, n_mels)
            yield Extracted(None if problem else features, rate, problem)


def _write(results: Iterable[Extracted], dtype: str, path: Path) -> Made:
    clips, hasher = [], xxhash.xxh3_128()
    with path.open("wb") as file:
        for features, rate, problem in results:
            content = b"" if features is None else features.astype(dtype, copy=False).tobytes()
            file.write(content)
            hasher.update(content)
            clips.append((0 if features is None else len(features), rate, problem))
    return Made({"clips": clips}, {path: hasher.hexdigest()})


MAX_CLIP_MINUTES = 60
HEADERS_FIRST_FROM_BYTES = 1 << 28
UNLABELLED = "has an empty or NaN label"


class Extraction:
    """Iterates over (clip, (frames, n_mels) features). Bad clips are reported in one error, or skipped.

    With `pieces`, all clips are extracted to disk before the first is yielded, unless they are there already.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        features: ClipFeatures,
        workers: Workers,
        skip_key: str,
        *,
        skip: bool,
        pieces: KeptClips | None = None,
    ) -> None:
        self._clips, self._features, self._workers = clips, features, workers
        self._skip_key, self._skip, self._pieces = skip_key, skip, pieces
        self.faults: list[str] = []
        self.rates: set[int] = set()

    def __iter__(self) -> Iterator[tuple[Clip, NDArray[Any]]]:
        if not self._skip and self._is_large():  # Report most faults before the slow extraction.
            self._refuse_faults(map_with_progress("Reading headers", _problem_in_header, self._clips, REQUESTS_AT_ONCE))
        if self._pieces:
            self._refuse_faults(self._pieces.complete(self._clips, self._features, self._workers))
        extract = partial(_extract, self._features)
        results = self._pieces or map_with_progress("Extracting features", extract, self._clips, self._workers)
        problems, is_doomed = [], False
        for clip, (features, rate, problem) in zip(self._clips, results, strict=True):
            problems.append(problem)
            is_doomed = is_doomed or (bool(problem) and not self._skip)
            if features is not None and not is_doomed:
                self.rates.add(rate)
                yield clip, features
        self._refuse_faults(problems)

    @property
    def notes(self) -> list[str]:
        return [f"Skipped {len(self.faults):,} bad clip(s):{self._listed()}"] if self.faults else []

    def _is_large(self) -> bool:
        n_bytes = 0
        for clip in self._clips:
            n_bytes += clip.path.stat().st_size if clip.path.is_file() else 0
            if n_bytes > HEADERS_FIRST_FROM_BYTES:
                return True
        return False

    def _refuse_faults(self, problems: Iterable[str]) -> None:
        # `problems` has an entry for each clip, which is empty for a good one.
        self.faults = [_fault(clip, problem) for clip, problem in zip(self._clips, problems, strict=True) if problem]
        if self._skip or not self.faults:
            return
        section, advice = self._skip_key.partition(".")[0], f"Fix them, or set {self._skip_key}=true to leave them out."
        if len(self.faults) == len(self._clips):
            are_missing = not self._clips[0].path.exists()
            advice = f"If the files lie elsewhere, set {section}.audio_path." if are_missing else "Fix them."
        if any(PAST_THE_END in fault for fault in self.faults):
            advice += f" If the spans have another unit or are cut already, set {section}.span_unit or ignore_columns."
        raise InputError(f"{len(self.faults):,} of {len(self._clips):,} clips are bad. {advice}{self._listed()}")

    def _listed(self) -> str:
        log.debug("All bad clips:%s", itemised(self.faults, len(self.faults)))
        return itemised(self.faults)


def _extract(extractor: ClipFeatures, clip: Clip) -> Extracted:
    if clip.label == "":
        return Extracted(problem=UNLABELLED)
    try:
        start, end, in_samples = clip.span
        per_s = read_header(clip.path).rate if in_samples else 1
        span_s = start / per_s, end and end / per_s
        with decoded(clip.path, extractor.sample_rate, mono=True, span_s=span_s) as audio:
            if audio.shape[1] > MAX_CLIP_MINUTES * 60 * extractor.sample_rate:
                return Extracted(problem=f"is longer than the limit for a clip, {MAX_CLIP_MINUTES} minutes")
            features = np.concatenate([block[0] for block in extractor.blocks(audio)])
            return Extracted(features, audio.header.rate)
    except BadAudio as error:
        return Extracted(problem=error.problem)


def _problem_in_header(clip: Clip) -> str:
    try:
        read_header(clip.path)
    except BadAudio as error:
        return error.problem
    return UNLABELLED if clip.label == "" else ""


def _fault(clip: Clip, problem: str) -> str:
    place = f"line {clip.line}: " if clip.line else ""
    if not clip.name:
        return f"{place}the path is empty"
    return f"{place}{clip.name} {problem}{f' (looked for {clip.path})' if not clip.path.exists() else ''}"
