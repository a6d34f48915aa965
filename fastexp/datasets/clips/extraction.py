"""Extracting the log-mel features of many clips, on several threads and in constant memory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.audio import PAST_THE_END, BadAudio, decoded, read_header
from fastexp.datasets.clips.listing import Clip
from fastexp.datasets.parallel import map_with_progress
from fastexp.features import LogMel
from fastexp.support.errors import InputError, itemised
from fastexp.support.terminal import log

MAX_CLIP_MINUTES = 60
HEADERS_FIRST_FROM_BYTES = 1 << 28


class Extraction:
    """Iterates over (clip, (frames, n_mels) features). Bad clips are reported in one error, or skipped."""

    def __init__(self, clips: Sequence[Clip], features: LogMel, threads: int, skip_key: str, *, skip: bool) -> None:
        self._clips, self._features, self._threads = clips, features, threads
        self._skip_key, self._skip = skip_key, skip
        self.faults: list[str] = []
        self.rates: set[int] = set()

    def __iter__(self) -> Iterator[tuple[Clip, NDArray[np.float32]]]:
        if not self._skip and self._is_large():  # Report most faults before the slow extraction.
            self.faults = [fault for clip in self._clips if (fault := _fault_in_header(clip))]
            self._refuse_faults()
        results = map_with_progress("Extracting features", self._extract, self._clips, self._threads)
        for clip, result in zip(self._clips, results, strict=True):
            if isinstance(result, str):
                self.faults.append(result)
            elif self._skip or not self.faults:
                yield clip, result
        if not self._skip:
            self._refuse_faults()

    @property
    def notes(self) -> list[str]:
        return [f"Skipped {len(self.faults):,} bad clip(s):{self._listed()}"] if self.faults else []

    def _extract(self, clip: Clip) -> NDArray[np.float32] | str:
        if clip.label == "":
            return _fault(clip, "has an empty or NaN label")
        try:
            start, end, in_samples = clip.span
            per_s = read_header(clip.path).rate if in_samples else 1
            span_s = start / per_s, end and end / per_s
            with decoded(clip.path, self._features.sample_rate, mono=True, span_s=span_s) as audio:
                self.rates.add(audio.header.rate)
                if audio.shape[1] > MAX_CLIP_MINUTES * 60 * self._features.sample_rate:
                    return _fault(clip, f"is longer than the limit for a clip, {MAX_CLIP_MINUTES} minutes")
                return np.concatenate([block[0] for block in self._features.blocks(audio)])
        except BadAudio as error:
            return _fault(clip, error.problem)

    def _is_large(self) -> bool:
        n_bytes = 0
        for clip in self._clips:
            with suppress(OSError):
                n_bytes += clip.path.stat().st_size
            if n_bytes > HEADERS_FIRST_FROM_BYTES:
                return True
        return False

    def _refuse_faults(self) -> None:
        if not self.faults:
            return
        section, advice = self._skip_key.partition(".")[0], f"Fix them, or set {self._skip_key}=true to leave them out."
        if len(self.faults) == len(self._clips):
            advice = f"If the files lie elsewhere, set {section}.audio_path." if self._clips[0].line else "Fix them."
        if any(PAST_THE_END in fault for fault in self.faults):
            advice += f" If the spans have another unit or are cut already, set {section}.span_unit or ignore_columns."
        raise InputError(f"{len(self.faults):,} of {len(self._clips):,} clips are bad. {advice}{self._listed()}")

    def _listed(self) -> str:
        log.debug("All bad clips:%s", itemised(self.faults, len(self.faults)))
        return itemised(self.faults)


def _fault_in_header(clip: Clip) -> str | None:
    try:
        read_header(clip.path)
    except BadAudio as error:
        return _fault(clip, error.problem)
    return _fault(clip, "has an empty or NaN label") if clip.label == "" else None


def _fault(clip: Clip, problem: str) -> str:
    place = f"line {clip.line}: " if clip.line else ""
    if not clip.name:
        return f"{place}the path is empty"
    return f"{place}{clip.name} {problem}{f' (looked for {clip.path})' if problem == 'is missing' else ''}"
