"""SALSA (Nguyen et al., 2022, arXiv:2110.00275): log spectra, and the direction of each cell that one source dominates.

A cell is one frequency bin in one frame. It gets a direction if it stands out from a running noise floor, and if its
covariance over seven frames has a first eigenvalue over five times the second. The direction comes from the first
eigenvector. In the spectra, the top quarter of the bins is averaged in groups of eight.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
import scipy
from numpy.typing import NDArray

from fastexp.features.extractor import AudioFormat, Floats, Samples, SpatialExtractor, Stft
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice, check_range

# The sizes that follow from SALSA's settings.

NO_DIRECTION_BELOW = 1e-9
"""Smaller products of a unit eigenvector's components are rounding noise, as when only one channel has a signal."""


class SalsaSizes(NamedTuple):
    n_whole: int
    """How many bins, starting at bin 1, get a column each."""
    n_averaged: int
    """How many columns follow those, each the mean of eight bins."""
    bins: range
    """The bins that get directions, which are written starting at column 0."""
    is_foa: bool
    radians_per_metre: float
    """The phase difference per metre of path difference, in bin 1."""


# SALSA as its paper describes it: a batched eigendecomposition of a whole clip's cells above the noise floor.


def reference_salsa(audio: NDArray[Any], n_fft: int, hop_length: int, plan: SalsaSizes) -> NDArray[np.float32]:
    spectra = _stft(audio.astype(np.float32), n_fft, hop_length)
    powers = np.abs(spectra[..., 1:]) ** 2
    powers[..., -1] = 0  # The authors leave the last bin out of its average.
    averaged = powers[..., plan.n_whole :].reshape(4, -1, plan.n_averaged, 8).mean(-1)
    levels = 10 * np.log10(np.maximum(np.concatenate([powers[..., : plan.n_whole], averaged], -1), 1e-10))

    cells = spectra[..., plan.bins].astype(np.complex128).transpose(1, 2, 0)
    frames, columns = _above_noise_floor(np.abs(cells[..., 0]) ** 2).nonzero()
    neighbours = cells[(frames[:, None] + np.arange(-3, 4)) % len(cells), columns[:, None]]
    values, vectors = np.linalg.eigh(neighbours.transpose(0, 2, 1) @ neighbours.conj() / 7)
    coherent = values[:, -1] > 5 * values[:, -2]
    frames, columns, first = frames[coherent], columns[coherent], vectors[coherent, :, -1]

    relative = first[:, 1:] * first[:, :1].conj()
    if plan.is_foa:
        sizes = np.linalg.norm(relative.real, axis=1, keepdims=True)
        found = relative.real / np.where(sizes > NO_DIRECTION_BELOW, sizes, np.inf)
    else:
        angles = np.where(np.abs(relative) > NO_DIRECTION_BELOW, np.angle(relative), 0)
        found = angles / (plan.radians_per_metre * (columns[:, None] + plan.bins.start))
    directions = np.zeros_like(levels[:3])
    directions[:, frames, columns] = found.T
    return np.concatenate([levels, directions]).astype(np.float32)


def _stft(audio: NDArray[np.float32], n_fft: int, hop_length: int) -> NDArray[np.complex64]:
    padded = np.pad(audio, [(0, 0), (n_fft // 2, n_fft // 2)], "reflect")
    starts = np.arange(0, audio.shape[1] + 1, hop_length)
    window = np.hanning(n_fft + 1)[:-1].astype(np.float32)
    spectra: NDArray[np.complex64] = scipy.fft.rfft(padded[:, starts[:, None] + np.arange(n_fft)] * window)
    return spectra


def _above_noise_floor(powers: NDArray[np.float64]) -> NDArray[np.bool_]:
    levels = np.sqrt((np.roll(powers, 2, 0) + np.roll(powers, 1, 0) + powers) / 3)
    floor, countdown = 0.5 * levels[:5].mean(0), np.full(levels.shape[1], 3)
    passes = np.zeros(levels.shape, bool)
    for t, level in enumerate(levels):
        rising = level > floor
        countdown = np.where(rising, countdown - 1, 3)
        floor = np.maximum(floor * np.where(rising, np.where(countdown >= 0, 1.02, 1.002), 0.98), 1e-6)
        passes[t] = level > 1.5 * floor
    return passes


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
    def plan(self) -> SalsaSizes:
        n_whole = self.n_fft * 3 // 8
        bins = range(max(self._bin(LOWEST_HZ), 1), min(self._bin(HIGHEST_HZ[self.audio_format]), n_whole))
        return SalsaSizes(n_whole, self.n_fft // 64, bins, self.audio_format == "foa", self.radians_per_metre(1))

    @property
    def n_columns(self) -> int:
        return self.plan.n_whole + self.plan.n_averaged

    def blocks(self, audio: Samples) -> Iterator[Floats]:
        if self.impl == "reference":
            return iter([reference_salsa(audio[:, :], self.n_fft, self.hop_length, self.plan)])
        from fastexp.features import salsa_numba  # Training from a store need not load numba for this.

        return salsa_numba.salsa(audio, self.stft, self.plan)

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
