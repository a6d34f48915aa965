"""SALSA-Lite (Nguyen et al., 2022, arXiv:2111.08192)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastexp.features.extractor import AudioFormat, Floats, Samples, SpatialExtractor, Stft, decibels, power
from fastexp.support.errors import check_choice, check_range

HIGHEST_HZ = 9000


@dataclass(frozen=True, kw_only=True)
class SalsaLite(SpatialExtractor):
    """Extracts SALSA-Lite features from a four-microphone array.

    It maps (4, samples) floats to (7, frames, bins up to 9 kHz) float32: four spectrograms in dB, and the path
    differences from the first microphone to the other three, in metres. At 24 kHz there are 191 bins.

    Args:
        sample_rate: The rate in Hz at which features are computed, at least 18,000.
        audio_format: Must be "mic".
        fmax: The frequency in Hz above which the path differences are set to 0.
    """

    audio_format: AudioFormat = "mic"
    fmax: float = 2000.0

    def __post_init__(self) -> None:
        check_choice("audio_format", self.audio_format, ["mic"])
        check_range("sample_rate", self.sample_rate, at_least=2 * HIGHEST_HZ)
        check_range("fmax", self.fmax, above=0, at_most=HIGHEST_HZ)

    @cached_property
    def stft(self) -> Stft:
        return Stft(512, 300, 512)

    @property
    def n_columns(self) -> int:
        return self._bin(HIGHEST_HZ) - 1

    def blocks(self, audio: Samples) -> Iterator[Floats]:
        n_phases = min(self._bin(self.fmax), self.n_columns)
        for span in self.stft.spans(self.n_frames(audio.shape[1])):
            spectra = self.stft(audio, *span)[..., 1 : 1 + self.n_columns]
            features = np.zeros((7, *spectra.shape[1:]), np.float32)
            features[:4] = decibels(power(spectra))
            crossed = spectra[1:, :, :n_phases] * spectra[0, :, :n_phases].conj() + 0  # The angle of -0 would be π.
            features[4:, :, :n_phases] = np.angle(crossed) / self.radians_per_metre(np.arange(1, 1 + n_phases))
            yield features
