"""The short-time Fourier transform, for any range of frames, so that no recording has to fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import scipy  # Its subpackages load lazily, so training on stored features never imports them.
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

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
