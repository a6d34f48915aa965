"""What feature extractors share: the short-time Fourier transform, and working in blocks of frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import scipy  # Its subpackages load lazily, so training on stored features never imports them.
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastexp.support.errors import ArgumentError, check_range

# The short-time Fourier transform, for any range of frames, so that no recording has to fit in memory.

BLOCK_SAMPLES = 1 << 16
"""The frames of about this many samples are transformed at once, so that they fit in the CPU cache."""
POWER_FLOOR = 1e-10

Floats = NDArray[np.float32]
Spectra = NDArray[np.complex64]


class Samples(Protocol):
    """An array of (channels, samples) floats, or a recording that is sliced like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: tuple[slice, slice]) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Stft:
    """Frame t is centred on sample t * hop_length, under a periodic Hann window. The transform is not scaled."""

    n_fft: int
    hop_length: int
    window_length: int
    mirror: bool = True
    """Whether to pad the signal by reflection, or with zeros."""
    offset: float = 0.0
    """Added to every sample."""

    @cached_property
    def window(self) -> Floats:
        hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(self.window_length) / self.window_length)
        before = (self.n_fft - self.window_length) // 2
        return np.pad(hann, (before, self.n_fft - self.window_length - before)).astype(np.float32)

    def n_frames(self, n_samples: int) -> int:
        return 1 + n_samples // self.hop_length

    def spans(self, n_frames: int) -> Iterator[tuple[int, int]]:
        step = max(BLOCK_SAMPLES // self.n_fft, 1)
        return ((start, min(start + step, n_frames)) for start in range(0, n_frames, step))

    def __call__(self, audio: Samples, start: int, stop: int) -> Spectra:
        """Return the spectra of frames `start` to `stop`, as (channels, stop - start, n_fft / 2 + 1)."""
        first = start * self.hop_length - self.n_fft // 2
        samples = self._padded(audio, first, first + (stop - start - 1) * self.hop_length + self.n_fft)
        frames = sliding_window_view(samples, self.n_fft, axis=1)[:, :: self.hop_length]
        spectra: Spectra = scipy.fft.rfft(frames * self.window, overwrite_x=True)
        return spectra

    def _padded(self, audio: Samples, first: int, last: int) -> Floats:
        n = audio.shape[1]
        places = None
        if first < 0 or last > n:
            period = max(2 * n - 2, 1)
            places = np.arange(first, last) % period
            places = np.minimum(places, period - places)
        low, high = (first, last) if places is None else (places.min(), places.max() + 1)
        samples = np.ascontiguousarray(audio[:, low:high], np.float32)
        if self.offset:
            samples = samples + np.float32(self.offset)
        if places is not None:
            samples = samples.take(places - low, axis=1)
            if not self.mirror:
                samples[:, : max(-first, 0)] = samples[:, max(n - first, 0) :] = 0
        return samples


def power(spectra: Spectra) -> Floats:
    squares: Floats = np.square(spectra.real) + np.square(spectra.imag)
    return squares


def decibels(powers: Floats) -> Floats:
    """Convert to dB in place. It uses np.log, which NumPy vectorises on more processors than log10."""
    np.log(np.maximum(powers, np.float32(POWER_FLOOR), out=powers), out=powers)
    powers *= np.float32(10 / np.log(10))
    return powers


# The base classes of feature extractors, which work in blocks of frames and can be rebuilt from their settings.

AudioFormat = Literal["foa", "mic", "stereo"]
SPEED_OF_SOUND = 343.0


@dataclass(frozen=True, kw_only=True)
class Extractor(ABC):
    audio_channels: ClassVar[int]
    sample_rate: int

    @property
    @abstractmethod
    def stft(self) -> Stft: ...

    @abstractmethod
    def blocks(self, audio: Samples) -> Iterator[Floats]:
        """Yield consecutive float32 blocks of (channels, frames, columns), from audio that is at `sample_rate`."""

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that determines the features: the class's name in `fastexp.features`, and its arguments."""
        return {"name": type(self).__name__, **{key: value for key, value in asdict(self).items() if key != "impl"}}

    def n_frames(self, n_samples: int) -> int:
        """Return the number of feature frames for that many samples at `sample_rate`."""
        return self.stft.n_frames(n_samples)

    def __call__(self, audio: Any, sample_rate: int | None = None) -> Floats:
        """Extract the features of a whole recording.

        Args:
            audio: (channels, samples) floats, as an array or a tensor.
            sample_rate: The audio's rate in Hz, from which it is resampled if necessary. None is the extractor's rate.

        Returns:
            A float32 array of (feature channels, frames, columns), not normalised.
        """
        samples = np.asarray(audio.float().numpy(force=True) if hasattr(audio, "detach") else audio)
        if samples.ndim != 2 or len(samples) != self.audio_channels or not samples.size:
            raise ArgumentError(f"audio must have shape ({self.audio_channels}, samples), not {samples.shape}.")
        if samples.dtype.kind != "f":
            raise ArgumentError(f"audio must be floats, not {samples.dtype}. Divide 16-bit samples by 32768.")
        if not np.isfinite(samples).all():
            raise ArgumentError("audio has samples that are NaN or infinite.")
        check_range("sample_rate", sample_rate, above=0)
        if sample_rate not in (None, self.sample_rate):
            samples = soxr.resample(samples.T.astype(np.float32), sample_rate, self.sample_rate).T
        features, start = None, 0
        for block in self.blocks(samples):  # Copy each block while it is still in the CPU cache.
            if features is None:
                features = np.empty((len(block), self.n_frames(samples.shape[1]), block.shape[2]), np.float32)
            features[:, start : (start := start + block.shape[1])] = block
        assert features is not None
        return features


@dataclass(frozen=True, kw_only=True)
class SpatialExtractor(Extractor):
    """An extractor whose features are a spectrogram in dB of each audio channel, and then any spatial channels."""

    audio_channels = 4
    n_channels: ClassVar[int] = 7
    n_scaled_channels: ClassVar[int] = 4
    """How many of the first channels are standardised for training."""
    sample_rate: int = 24_000
    audio_format: AudioFormat

    @property
    @abstractmethod
    def n_columns(self) -> int: ...

    def _bin(self, hertz: float) -> int:
        return int(hertz * self.stft.n_fft / self.sample_rate)

    def radians_per_metre(self, bins: Any) -> Any:
        """Return the phase difference, in those frequency bins, that one metre of path difference causes."""
        return 2 * np.pi * self.sample_rate / (SPEED_OF_SOUND * self.stft.n_fft) * bins
