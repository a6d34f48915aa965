"""SALSA (Nguyen et al., 2022, arXiv:2110.00275): log spectra, and the direction of each cell that one source dominates.

A cell is one frequency bin in one frame. It gets a direction if it stands out from a running noise floor, and if its
covariance over seven frames has a first eigenvalue over five times the second. The direction comes from the first
eigenvector. In the spectra, the top quarter of the bins is averaged in groups of eight.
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
"""Tolerances between implementations: dB, direction, and the fraction or count of cells active in only one."""


def salsa(
    audio: Any, *, sample_rate: int = 24_000, audio_format: AudioFormat = "foa", impl: Side = "optimized"
) -> Floats:
    """Compute the SALSA features of a four-channel recording.

    The noise floor runs through time and frames wrap around, so extract whole recordings and cut windows afterwards.

    Args:
        audio: (4, samples) floats, as an array or a tensor.
        sample_rate: The audio's rate in Hz. Other rates are resampled to 24 kHz.
        audio_format: "foa" for first-order Ambisonics in the order W, Y, Z, X, or "mic" for a microphone array.
        impl: "reference" uses a batched eigendecomposition. "optimized" is compiled, and agrees up to rounding.

    Returns:
        (7, 1 + samples at 24 kHz // 300, 200) float32, not normalised. Channels 0 to 3 are spectrograms in dB. Channels
        4 to 6 are 0 unless one source dominates, and then a unit (y, z, x) for FOA or path differences in m for MIC.
    """
    return Salsa(audio_format=audio_format, impl=impl)(audio, sample_rate)


@dataclass(frozen=True, kw_only=True)
class Salsa(SpatialExtractor):
    """Extracts SALSA features with any STFT size. `audio_format`, `impl` and the output are those of `salsa`.

    With the optimized implementation, `blocks` also handles recordings that do not fit in memory.

    Args:
        sample_rate: The rate in Hz at which features are computed.
        n_fft: The FFT and window length in samples: 256, 512 or 1024, for 100, 200 or 400 columns.
        hop_length: The step between frames, in samples.
    """

    audio_format: AudioFormat = "foa"
    n_fft: int = 512
    hop_length: int = 300
    impl: Side = "optimized"

    def __post_init__(self) -> None:
        check_choice("audio_format", self.audio_format, ("foa", "mic"))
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
        """Describe where two extractions of one recording differ beyond tolerance, or return None.

        Args:
            blocks: Consecutive (reference, candidate) blocks of (7, frames, columns).
            spacing: Extra relative tolerance, for the rounding of the dtype that the features were stored in.
        """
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
