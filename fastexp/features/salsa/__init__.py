"""SALSA (Nguyen et al., 2022, arXiv:2110.00275): log spectra, and the direction of each cell that one source dominates.

Channels 0 to 3 are dB, with the top quarter of the bins averaged in eights. Channels 4 to 6 are zero but in cells that
stand out from a running noise floor, and whose covariance over seven frames has a first eigenvalue five times the
second. There they hold the first eigenvector: for FOA as a unit (y, z, x), and for MIC as path differences in metres.
The floor runs through time and frames wrap around, so a window cut from the audio would get other features.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from fastexp.features.extractor import AudioFormat, SpatialExtractor
from fastexp.features.salsa import reference
from fastexp.features.salsa.plan import Plan
from fastexp.features.stft import Floats, Samples, Stft
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice, check_range

LOWEST_HZ = 50
HIGHEST_HZ = {"foa": 9000, "mic": 4000}
LEVEL_DB, DIRECTION, FLIPPED_SHARE, FLIPPED_CELLS = 0.02, 1e-3, 1e-3, 2
"""How far two extractions may be apart."""


def salsa(
    audio: Any, *, sample_rate: int = 24_000, audio_format: AudioFormat = "foa", impl: Side = "optimized"
) -> Floats:
    """(7, 1 + samples // 300, 200) float32 from (4, samples) floats, not normalised. Other rates become 24 kHz first.

    FOA channels are in the order W, Y, Z, X.
    """
    return Salsa(audio_format=audio_format, impl=impl)(audio, sample_rate)


@dataclass(frozen=True, kw_only=True)
class Salsa(SpatialExtractor):
    """`salsa` with all its settings, and for recordings that do not fit in memory."""

    audio_format: AudioFormat = "foa"
    n_fft: int = 512
    hop_length: int = 300
    impl: Side = "optimized"

    def __post_init__(self) -> None:
        check_choice("audio_format", self.audio_format, get_args(AudioFormat))
        check_choice("impl", self.impl, get_args(Side))
        check_range("sample_rate", self.sample_rate, at_least=1000)
        if self.n_fft not in (256, 512, 1024):
            raise ArgumentError(f"n_fft must be 256, 512 or 1024, not {self.n_fft}.")
        check_range("hop_length", self.hop_length, at_least=1, at_most=self.n_fft)

    @cached_property
    def stft(self) -> Stft:
        return Stft(self.n_fft, self.hop_length, self.n_fft)

    @cached_property
    def plan(self) -> Plan:
        n_whole = self.n_fft * 3 // 8
        bins = range(max(self._bin(LOWEST_HZ), 1), min(self._bin(HIGHEST_HZ[self.audio_format]), n_whole))
        return Plan(n_whole, self.n_fft // 64, bins, self.audio_format == "foa", self.radians_per_metre(1))

    @property
    def n_columns(self) -> int:
        return self.plan.n_whole + self.plan.n_averaged

    def blocks(self, audio: Samples) -> Iterator[Floats]:
        if self.impl == "reference":
            return iter([reference.salsa(audio[:, :], self.n_fft, self.hop_length, self.plan)])
        from fastexp.features.salsa import in_numba  # Training from a store need not load numba for this.

        return in_numba.salsa(audio, self.stft, self.plan)

    def find_difference(self, blocks: Iterator[tuple[Floats, Floats]], spacing: float = 0) -> str | None:
        """Of two extractions of a clip, as pairs of blocks. `spacing` is the relative rounding of their storage."""
        n_active = n_flipped = start = 0
        periods = 2 * np.pi / self.radians_per_metre(self.plan.bins.start + np.arange(self.n_columns))
        for expected, found in blocks:
            masks = [np.abs(side[4:]).max(0) > DIRECTION**2 for side in (expected, found)]
            gaps = np.abs(found - expected)
            if self.audio_format == "mic":  # Rounding decides between a phase of π and of -π.
                gaps[4:] = np.minimum(gaps[4:], np.abs(gaps[4:] - periods))
            gaps[4:] *= masks[0] & masks[1]
            allowed = np.repeat([LEVEL_DB, DIRECTION], [4, 3])[:, None, None] + spacing * np.abs(expected)
            for channel, frame, column in np.argwhere(~(gaps <= allowed))[:1]:
                values = (side[channel, frame, column] for side in (found, expected))
                place = f"features[{channel}, {start + frame}, {column}]"
                return "{} is {:.6g}, but {:.6g} in the reference".format(place, *values)
            n_active, n_flipped = n_active + masks[0].sum(), n_flipped + (masks[0] != masks[1]).sum()
            start += expected.shape[1]
        if n_flipped > max(FLIPPED_SHARE * n_active, FLIPPED_CELLS):
            return f"{n_flipped:,} cells have a direction on one side only, beside {n_active:,} in the reference"
        return None
