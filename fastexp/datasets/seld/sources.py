"""A recording's features, from its audio or from the HDF5 file that SALSA's own code made of it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastexp.datasets.audio import BadAudio, decoded, read_header
from fastexp.datasets.seld.recordings import HDF5_SUFFIXES
from fastexp.datasets.seld.settings import STEREO_YEAR
from fastexp.features.extractor import Floats, SpatialExtractor
from fastexp.metrics.seld.events import FRAMES_PER_S
from fastexp.support.errors import InputError
from fastexp.support.urls import for_library

HDF5_BLOCK_FRAMES = 800


class Extent(NamedTuple):
    n_labels: int
    """Frames of 100 ms, the last of which may be incomplete."""
    rate: int | None


def frames_per_label(extractor: SpatialExtractor) -> int:
    n_frames, rest = divmod(extractor.sample_rate, FRAMES_PER_S * extractor.stft.hop_length)
    if rest:
        raise InputError(f"A hop of {extractor.stft.hop_length} samples does not divide a label's 100 ms evenly.")
    return n_frames


def format_name(extractor: SpatialExtractor) -> str:
    return "stereo" if extractor.audio_format == "stereo" else extractor.audio_format.upper()


def measure(path: Path, extractor: SpatialExtractor) -> Extent:
    """Read a recording's length and sample rate from its header, and raise if the header shows it to be unusable."""
    if path.suffix.lower() in HDF5_SUFFIXES:
        with _hdf5_features(path, extractor) as features:
            return Extent(max(math.ceil((features.shape[1] - 1) / frames_per_label(extractor)), 1), None)
    header = read_header(path)
    if header.channels != extractor.audio_channels:
        problem = f"has {header.channels} channel(s), but {format_name(extractor)} audio has {extractor.audio_channels}"
        raise BadAudio(path, problem + (f". Stereo needs dataset.year={STEREO_YEAR}" if header.channels == 2 else ""))
    return Extent(-(-header.frames * FRAMES_PER_S // header.rate), header.rate)


def read_features(path: Path, extractor: SpatialExtractor, scratch: Path | None = None) -> Iterator[Floats]:
    """Yield blocks of (channels, frames, columns), up to the end of the last label frame."""
    n_left = measure(path, extractor).n_labels * frames_per_label(extractor)
    for block in _blocks(path, extractor, scratch):
        if not np.isfinite(block).all():
            raise BadAudio(path, "gives features that are NaN or infinite")
        if n_left > 0:
            yield block[:, :n_left]
        n_left -= block.shape[1]


def _blocks(path: Path, extractor: SpatialExtractor, scratch: Path | None) -> Iterator[Floats]:
    if path.suffix.lower() in HDF5_SUFFIXES:
        with _hdf5_features(path, extractor) as features:
            for start in range(0, features.shape[1], HDF5_BLOCK_FRAMES):
                yield features[:, start : start + HDF5_BLOCK_FRAMES].astype(np.float32, copy=False)
    else:
        with decoded(path, extractor.sample_rate, scratch=scratch) as audio:
            yield from extractor.blocks(audio)


@contextmanager
def _hdf5_features(path: Path, extractor: SpatialExtractor) -> Iterator[Any]:
    try:
        import h5py
    except ImportError as error:
        raise InputError(f"Reading {path} needs h5py, the extra `hdf5` of fastexp: pip install h5py") from error

    # The files hold no settings, but SALSA names their folder after them.
    ours = extractor.sample_rate, extractor.stft.n_fft, extractor.stft.hop_length
    if (named := re.search(r"(\d+)fs_(\d+)nfft_(\d+)nhop", str(path))) and tuple(map(int, named.groups())) != ours:
        raise BadAudio(path, "was made with {}, but dataset.features has {}fs_{}nfft_{}nhop".format(named[0], *ours))
    try:
        with for_library(path) as source, h5py.File(source, "r") as file:
            features = file.get("feature")
            if not isinstance(features, h5py.Dataset):
                raise BadAudio(path, f"has no array `feature`, only {', '.join(file) or 'nothing'}")
            expected = extractor.n_channels, extractor.n_columns
            if features.ndim != 3 or features.shape[::2] != expected or not features.size:
                raise BadAudio(
                    path, "has shape {}, but dataset.features gives ({}, frames, {})".format(features.shape, *expected)
                )
            yield features
    except OSError as error:
        raise BadAudio(path, f"is not a whole HDF5 file ({error})") from error
