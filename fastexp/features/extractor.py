"""The base classes of feature extractors, which work in blocks of frames and can be rebuilt from their settings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import soxr

from fastexp.features.stft import Floats, Samples, Stft
from fastexp.support.errors import ArgumentError, check_range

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
