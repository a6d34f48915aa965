"""SALSA's augmentations, in place, on one window of (channels, frames, columns)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastexp.features.mel import MICROPHONE_PAIRS
from fastexp.features.stft import Floats

Rotation = NDArray[np.float64]
"""(3, 3): `directions @ rotation` gives the target directions after a channel swap."""
MIC_SWAPS = (
    ((0, 2, 1, 3), [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
    ((3, 1, 2, 0), [[0, -1, 0], [-1, 0, 0], [0, 0, 1]]),
    ((1, 0, 3, 2), [[1, 0, 0], [0, -1, 0], [0, 0, -1]]),
)
"""Permutations of the microphones, each with the equivalent rotation or reflection of the room."""
FOA_CHANNELS_OF_AXES = (6, 4, 5)
MAX_SHIFT = 9


def swap_foa(features: Floats, bits: Sequence[int]) -> Rotation:
    """Transform FOA features. The four bits say whether to exchange x and y, and whether to negate x, y and z."""
    rotation = np.eye(3)
    if bits[0]:
        features[[1, 3, 4, 6]], rotation = features[[3, 1, 6, 4]], rotation[:, [1, 0, 2]]
    for axis, channel in enumerate(FOA_CHANNELS_OF_AXES):
        if bits[1 + axis]:
            features[channel] *= -1
            rotation[:, axis] *= -1
    return rotation


def swap_stereo(features: Floats) -> Rotation:
    """Exchange left and right, which negates the azimuth."""
    features[:] = features[::-1]
    return np.diag([1.0, -1.0, 1.0])


def swap_mic(features: Floats, bits: Sequence[int]) -> Rotation:
    """Permute the microphones of path differences, or of GCC (ten channels). Each bit applies one of MIC_SWAPS."""
    order, rotation = np.arange(4), np.eye(3)
    for bit, (swap, turn) in zip(bits, MIC_SWAPS, strict=True):
        if bit:
            order, rotation = order[list(swap)], rotation @ turn
    features[:4] = features[order]
    if len(features) == 7:
        paths = np.concatenate([np.zeros_like(features[:1]), features[4:]])
        features[4:] = paths[order[1:]] - paths[order[0]]
        return rotation
    correlations = dict(zip(MICROPHONE_PAIRS, features[4:].copy(), strict=True))
    for out, (a, b) in zip(features[4:], order[np.array(MICROPHONE_PAIRS)].tolist(), strict=True):
        if a < b:
            out[:] = correlations[a, b]
        else:  # The lags run from -M/2 to M/2 - 1, so the first has no opposite.
            out[:, 0], out[:, 1:] = 0, correlations[b, a][:, :0:-1]
    return rotation


def shift_frequencies(features: Floats, shift: int) -> None:
    """Shift the columns, upwards if `shift` is positive, with reflection padding. GCC channels are not shifted."""
    n_columns = features.shape[2]
    for channel in features[: 7 if len(features) == 7 else 4]:
        columns = channel if shift > 0 else channel[:, ::-1]
        gap = columns[:, abs(shift) : 0 : -1].copy()
        kept = channel[:, max(-shift, 0) : n_columns - max(shift, 0)].copy()
        channel[:, max(shift, 0) : n_columns + min(shift, 0)], columns[:, : abs(shift)] = kept, gap


def cut_out(features: Floats, generator: np.random.Generator) -> None:
    """Mask one rectangle, two stripes or eight small holes: the spectra with a random level, the rest with zeros."""
    whole = n_frames, n_columns = features.shape[1:]
    kind = generator.integers(3)
    if kind == 0:
        area = generator.uniform(0.02, 0.3) * n_frames * n_columns
        aspect = np.interp(generator.random(), [0, 1], [0.3 * n_frames / n_columns, 10 / 3])
        shapes = [(min(int((area * aspect) ** 0.5), n_frames - 1), min(int((area / aspect) ** 0.5), n_columns - 1))]
    elif kind == 1:
        frames, columns = (
            generator.integers(1, max(int(share * n), 2)) for share, n in zip((0.15, 0.2), whole, strict=True)
        )
        shapes = [(frames, n_columns), (n_frames, columns)]
    else:
        shapes = [(min(8, n_frames), 8)] * 8
    lowest, highest = features[:4].min(), features[:4].max()
    for shape in shapes:
        frame, column = (generator.integers(n - size + 1) for n, size in zip(whole, shape, strict=True))
        hole = features[:, frame : frame + shape[0], column : column + shape[1]]
        hole[:4], hole[4:] = generator.uniform(lowest, highest), 0
