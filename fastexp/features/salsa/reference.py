"""SALSA as its paper describes it: a batched eigendecomposition of a whole clip's cells above the noise floor."""

from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from fastexp.features.salsa.plan import NO_DIRECTION_BELOW, Plan


def salsa(audio: NDArray[Any], n_fft: int, hop_length: int, plan: Plan) -> NDArray[np.float32]:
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
