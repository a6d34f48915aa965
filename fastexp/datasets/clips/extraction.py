"""Extracting the log-mel features or waveforms of many clips, on several threads and in constant memory."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.datasets.audio import PAST_THE_END, BadAudio, decoded, read_header
from fastexp.datasets.clips.listing import Clip
from fastexp.datasets.parallel import map_with_progress
from fastexp.features import LogMel
from fastexp.storage.pieces import Made, Piece, Pieces
from fastexp.support.errors import InputError, itemised
from fastexp.support.files import digest_json
from fastexp.support.terminal import log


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
        threads: int,
        skip_key: str,
        *,
        skip: bool,
        pieces: KeptClips | None = None,
    ) -> None:
        self._clips, self._features, self._threads = clips, features, threads
        self._skip_key, self._skip, self._pieces = skip_key, skip, pieces
        self.faults: list[str] = []
        self.rates: set[int] = set()

    def __iter__(self) -> Iterator[tuple[Clip, NDArray[Any]]]:
        if not self._skip and self._is_large():  # Report most faults before the slow extraction.
            self._refuse_faults(map(_problem_in_header, self._clips))
        if self._pieces:
            self._refuse_faults(self._pieces.complete(self._extract_all))
        results = self._pieces or self._extract_all(range(len(self._clips)))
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

    def _extract_all(self, numbers: Sequence[int]) -> Iterator[Extracted]:
        return map_with_progress("Extracting features", self._extract, [self._clips[k] for k in numbers], self._threads)

    def _extract(self, clip: Clip) -> Extracted:
        if clip.label == "":
            return Extracted(problem=UNLABELLED)
        try:
            start, end, in_samples = clip.span
            per_s = read_header(clip.path).rate if in_samples else 1
            span_s = start / per_s, end and end / per_s
            with decoded(clip.path, self._features.sample_rate, mono=True, span_s=span_s) as audio:
                if audio.shape[1] > MAX_CLIP_MINUTES * 60 * self._features.sample_rate:
                    return Extracted(problem=f"is longer than the limit for a clip, {MAX_CLIP_MINUTES} minutes")
                features = np.concatenate([block[0] for block in self._features.blocks(audio)])
                return Extracted(features, audio.header.rate)
        except BadAudio as error:
            return Extracted(problem=error.problem)

    def _is_large(self) -> bool:
        n_bytes = 0
        for clip in self._clips:
            with suppress(OSError):
                n_bytes += clip.path.stat().st_size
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
