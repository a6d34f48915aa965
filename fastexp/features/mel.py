"""Log-mel spectrograms: of one channel, of two, and of four with intensity vectors or GCC-PHAT."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Literal, get_args

import numpy as np
import scipy
from numpy.typing import NDArray

from fastexp.features.extractor import (
    AudioFormat,
    Extractor,
    Floats,
    Samples,
    SpatialExtractor,
    Spectra,
    Stft,
    decibels,
    power,
)
from fastexp.support.errors import ArgumentError, check_choice, check_range

Variant = Literal["salsa", "baseline"]
MICROPHONE_PAIRS = tuple(combinations(range(4), 2))
BASELINE_RANGE_DB = 80
EPSILON = np.float32(1e-8)


class MelBank:
    """Slaney's filters: triangles of equal area, on a scale that is linear up to 1 kHz and logarithmic above."""

    def __init__(self, n_mels: int, n_fft: int, sample_rate: int, fmin: float, fmax: float) -> None:
        lowest, highest = (3 * f / 200 if f < 1000 else 15 + 27 * np.log(f / 1000) / np.log(6.4) for f in (fmin, fmax))
        mels = np.linspace(lowest, highest, n_mels + 2)
        edges = np.where(mels < 15, 200 * mels / 3, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
        hertz, low, peak, high = np.fft.rfftfreq(n_fft, 1 / sample_rate), edges[:-2], edges[1:-1], edges[2:]
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
        self.weights = (triangles * 2 / (high - low)).astype(np.float32)

    @cached_property
    def _sparse(self) -> Any:
        """The weights as a sparse matrix: a twentieth of the work, and it starts no BLAS threads."""
        return scipy.sparse.csr_array(self.weights)

    def __call__(self, values: NDArray[Any]) -> Floats:
        """Map (..., bins) to (..., mels)."""
        mels: Floats = (self._sparse @ values.reshape(-1, values.shape[-1]).T).T.reshape(*values.shape[:-1], -1)
        return mels


@dataclass(frozen=True, kw_only=True)
class LogMel(Extractor):
    """Extracts the log-mel spectrogram of mono audio: (1, samples) floats to (1, frames, n_mels) float32 in dB.

    Args:
        sample_rate: The rate in Hz at which features are computed. The bands span 0 Hz to half of it.
        n_mels: The number of mel bands.
        window_ms: The length of the Hann window, in milliseconds.
        hop_ms: The step between frames, in milliseconds.
    """

    audio_channels = 1
    sample_rate: int = 16_000
    n_mels: int = 40
    window_ms: float = 32.0
    hop_ms: float = 10.0

    def __post_init__(self) -> None:
        check_range("sample_rate", self.sample_rate, at_least=1000, at_most=384_000)
        check_range("n_mels", self.n_mels, at_least=1, at_most=1024)
        check_range("window_ms", self.window_ms, at_least=2, at_most=1000)
        check_range("hop_ms", self.hop_ms, at_least=1, at_most=self.window_ms)
        if not self._bank.weights.any(1).all():
            raise ArgumentError(
                f"n_mels is {self.n_mels}, which leaves some bands empty. Lower it, or raise window_ms."
            )

    @cached_property
    def stft(self) -> Stft:
        window, hop = (round(ms * self.sample_rate / 1000) for ms in (self.window_ms, self.hop_ms))
        return Stft(1 << (window - 1).bit_length(), hop, window, mirror=False)

    @cached_property
    def _bank(self) -> MelBank:
        return MelBank(self.n_mels, self.stft.n_fft, self.sample_rate, 0, self.sample_rate / 2)

    def blocks(self, audio: Samples) -> Iterator[Floats]:
        for span in self.stft.spans(self.n_frames(audio.shape[1])):
            yield decibels(self._bank(power(self.stft(audio, *span))))


@dataclass(frozen=True, kw_only=True)
class _SpatialMel(SpatialExtractor):
    """Log-mel spectrograms of four channels, followed by the spatial channels that a subclass computes."""

    variant: Variant = "salsa"

    def __post_init__(self) -> None:
        check_choice("variant", self.variant, get_args(Variant))
        check_choice("audio_format", self.audio_format, [type(self).audio_format])
        check_range("sample_rate", self.sample_rate, at_least=1000)

    @cached_property
    def stft(self) -> Stft:
        return Stft(512, 300, 512) if self.variant == "salsa" else Stft(1024, 480, 960, mirror=False, offset=1e-8)

    @property
    def n_columns(self) -> int:
        return 128 if self.variant == "salsa" else 64

    @cached_property
    def bank(self) -> MelBank:
        fmin = 50 if self.variant == "salsa" else 0
        return MelBank(self.n_columns, self.stft.n_fft, self.sample_rate, fmin, self.sample_rate / 2)

    def n_frames(self, n_samples: int) -> int:
        return max(self.stft.n_frames(n_samples) - (self.variant == "baseline"), 1)

    def blocks(self, audio: Samples) -> Iterator[Floats]:
        spans, floors = list(self.stft.spans(self.n_frames(audio.shape[1]))), None
        if self.variant == "baseline":  # The dB floor depends on the whole clip's peak, which needs a first pass.
            peaks = [self.bank(power(self.stft(audio, *span))).max((1, 2), keepdims=True) for span in spans]
            floors = decibels(np.max(peaks, 0)) - BASELINE_RANGE_DB
        for span in spans:
            spectra = self.stft(audio, *span)
            levels = decibels(self.bank(power(spectra)))
            levels = levels if floors is None else np.maximum(levels, floors)
            yield np.concatenate([levels, self._directions(spectra, audio, span)])

    @abstractmethod
    def _directions(self, spectra: Spectra, audio: Samples, span: tuple[int, int]) -> Floats: ...


@dataclass(frozen=True, kw_only=True)
class MelIntensity(_SpatialMel):
    """Extracts log-mel spectrograms and intensity vectors from first-order Ambisonics (FOA).

    It maps (4, samples) floats to (7, frames, bands) float32: four spectrograms in dB, and the intensity's y, z and x.

    Args:
        sample_rate: The rate in Hz at which features are computed.
        audio_format: Must be "foa", with the channels in the order W, Y, Z, X.
        variant: "salsa" follows SALSA's repository (128 bands, and 80 frames per second at 24 kHz). "baseline" follows
            the DCASE baseline (64 and 50).
    """

    n_scaled_channels = 7
    audio_format: AudioFormat = "foa"

    def _directions(self, spectra: Spectra, audio: Samples, span: tuple[int, int]) -> Floats:
        intensities = (spectra[0].conj() * spectra[1:]).real
        if self.variant == "salsa":
            return self.bank(intensities / (np.linalg.norm(intensities, axis=0) + EPSILON))
        return self.bank(intensities / (EPSILON + power(spectra[0]) + power(spectra[1:]).mean(0)))


@dataclass(frozen=True, kw_only=True)
class MelGcc(_SpatialMel):
    """Extracts log-mel spectrograms and GCC-PHAT cross-correlations from a four-microphone array.

    It maps (4, samples) floats to (10, frames, bands) float32: four spectrograms in dB, and the GCC-PHAT of the six
    microphone pairs, with as many lags as bands. `sample_rate` and `variant` are those of `MelIntensity`.

    Args:
        audio_format: Must be "mic".
    """

    n_channels = 10
    n_scaled_channels = 10
    audio_format: AudioFormat = "mic"

    @cached_property
    def _padded_stft(self) -> Stft:
        return replace(self.stft, n_fft=1024)

    def _directions(self, spectra: Spectra, audio: Samples, span: tuple[int, int]) -> Floats:
        spectra = self._padded_stft(audio, *span) if self.variant == "salsa" else spectra
        sizes = np.abs(spectra)
        phases = np.divide(spectra, sizes, out=np.zeros_like(spectra), where=sizes > 1e-30)
        crossed = np.stack([phases[b] * phases[a].conj() for a, b in MICROPHONE_PAIRS])
        correlations = scipy.fft.irfft(np.where(crossed == 0, 1, crossed))
        return np.concatenate([correlations[..., -self.n_columns // 2 :], correlations[..., : self.n_columns // 2]], -1)


@dataclass(frozen=True, kw_only=True)
class MelStereo(SpatialExtractor):
    """Extracts the features of the DCASE 2025 baseline: (2, samples) floats to (2, frames, 64) log-mel float32 in dB.

    There are 50 frames per second at 24 kHz. Levels are floored 80 dB below the loudest of both channels, and training
    does not standardise them.

    Args:
        sample_rate: The rate in Hz at which features are computed.
        audio_format: Must be "stereo", with the left channel first.
    """

    audio_channels = n_channels = 2
    n_scaled_channels = 0
    audio_format: AudioFormat = "stereo"

    def __post_init__(self) -> None:
        check_choice("audio_format", self.audio_format, ["stereo"])
        check_range("sample_rate", self.sample_rate, at_least=1000)

    @cached_property
    def stft(self) -> Stft:
        return Stft(1024, 480, 960, mirror=False)

    @property
    def n_columns(self) -> int:
        return 64

    @cached_property
    def _bank(self) -> MelBank:
        return MelBank(self.n_columns, self.stft.n_fft, self.sample_rate, 0, self.sample_rate / 2)

    def blocks(self, audio: Samples) -> Iterator[Floats]:
        spans = list(self.stft.spans(self.n_frames(audio.shape[1])))

        def levels() -> Iterator[Floats]:
            return (decibels(self._bank(power(self.stft(audio, *span)))) for span in spans)

        floor = max(block.max() for block in levels()) - BASELINE_RANGE_DB
        return (np.maximum(block, floor) for block in levels())
