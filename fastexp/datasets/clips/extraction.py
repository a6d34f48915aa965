"""Extracting the log-mel features of many clips, on several threads and in constant memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.audio import PAST_THE_END, BadAudio, decoded, read_header
from fastexp.datasets.clips.listing import Clip
from fastexp.datasets.clips.pieces import Extracted, KeptClips
from fastexp.datasets.parallel import map_with_progress
from fastexp.features import LogMel
from fastexp.support.errors import InputError, itemised
from fastexp.support.terminal import log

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
        features: LogMel,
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
        """`problems` has an entry for each clip, which is empty for a good one."""
        self.faults = [_fault(clip, problem) for clip, problem in zip(self._clips, problems, strict=True) if problem]
        if self._skip or not self.faults:
            return
        section, advice = self._skip_key.partition(".")[0], f"Fix them, or set {self._skip_key}=true to leave them out."
        if len(self.faults) == len(self._clips):
            advice = (
                f"If the files lie elsewhere, set {section}.audio_path." if "missing" in self.faults[0] else "Fix them."
            )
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
    return f"{place}{clip.name} {problem}{f' (looked for {clip.path})' if problem == 'is missing' else ''}"
