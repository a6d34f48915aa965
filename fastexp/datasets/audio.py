"""Reading recordings of any length, rate and sample format, and refusing damaged ones."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import SpooledTemporaryFile
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from fastexp.support.errors import InputError

# Reading M4A, which libsndfile cannot, through PyAV.

M4A = ".m4a"
NEEDS_PYAV = "needs PyAV, the extra `m4a` of fastexp: pip install av"
AAC_FRAME = 1024


def can_read(path: Path) -> bool:
    """Return whether PyAV is installed, and the file starts as an M4A does."""
    with path.open("rb") as file:
        return file.read(8)[4:] == b"ftyp" and find_spec("av") is not None


class M4aFile:
    """The first audio stream of an open PyAV container, with what `audio.py` uses of a `soundfile.SoundFile`."""

    subtype = "AAC"

    def __init__(self, container: Any) -> None:
        stream = container.streams.audio[0]
        self.samplerate, self.channels = stream.rate, stream.channels
        self.frames = _m4a_length(container, stream)
        self._blocks = self._decode(container, stream)
        self._held = np.empty((0, self.channels), np.float32)

    def seek(self, position: int) -> None:
        # Forwards, by decoding, since a frame of AAC depends on the one before it.
        while position and len(skipped := self.read(min(position, 64 * AAC_FRAME))):
            position -= len(skipped)

    def read(self, frames: int, dtype: str = "float32", always_2d: bool = True) -> NDArray[np.float32]:
        parts, n_held = [self._held], len(self._held)
        while n_held < frames and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            n_held += len(block)
        samples, self._held = np.split(np.concatenate(parts), [frames])
        return np.ascontiguousarray(samples)

    def _decode(self, container: Any, stream: Any) -> Iterator[NDArray[np.float32]]:
        import av

        to_floats, n_missing = av.AudioResampler("fltp"), self.frames  # Apple Lossless decodes to integers.
        for frame in container.decode(stream):
            for floats in to_floats.resample(frame):
                n_missing -= floats.samples
                yield floats.to_ndarray().T
        if 0 < n_missing < AAC_FRAME:  # The stated duration is rounded, and no whole frame is lost.
            yield np.zeros((n_missing, self.channels), np.float32)


def _m4a_length(container: Any, stream: Any) -> int:
    """Return the number of samples, without the encoder's priming and padding that Apple's gapless tag names."""
    stated, start = (round((x or 0) * stream.time_base * stream.rate) for x in (stream.duration, stream.start_time))
    tag = re.match(r"\s*\w+" + r" ([0-9A-Fa-f]+)" * 3, container.metadata.get("iTunSMPB", ""))
    if not tag:
        return int(stated)
    priming, padding, length = (int(number, 16) for number in tag.groups())
    if length and abs(priming + length + padding - stated) < AAC_FRAME and start == priming:
        return length
    return int(stated - start)  # An edit list has taken the priming off already, or the tag is another file's.


SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".rf64")
MAX_HOURS = 24
BLOCK_FRAMES = 1 << 16
IN_MEMORY_BYTES = 1 << 25
BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {
    b"RIFF": "little",
    b"RF64": "little",
    b"RIFX": "big",
    b"FORM": "big",
}
PAST_THE_END = "before its start time"
UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes WAV to a pipe cannot know the data's size, and puts a placeholder about this large."""


class BadAudio(InputError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}.")
        self.path, self.problem = path, problem


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


class Decoded:
    """Float32 samples, sliced like an array of (channels, samples). Long recordings spill to a temporary file."""

    def __init__(self, file: "SpooledTemporaryFile[bytes]", channels: int, header: Header) -> None:
        self.shape = (channels, file.tell() // (4 * channels))
        self.header = header
        self._file = file

    def __getitem__(self, key: tuple[slice, slice]) -> NDArray[np.float32]:
        start, stop, _ = key[1].indices(self.shape[1])
        samples = np.empty((stop - start, self.shape[0]), np.float32)
        self._file.seek(start * samples.strides[0])
        self._file.readinto(samples.data)
        return samples.T[key[0]]


def read_header(path: Path) -> Header:
    with _opened(path) as file:
        return Header(file.frames, file.samplerate, file.channels)


@contextmanager
def decoded(
    path: Path,
    rate: int,
    *,
    mono: bool = False,
    span_s: tuple[float, float | None] = (0, None),
    scratch: Path | None = None,
) -> Iterator[Decoded]:
    """Decode a recording, or a span of it, at `rate` Hz. Raises BadAudio before yielding if any of it is damaged."""
    with SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(scratch) if scratch else None) as spool:
        with _opened(path) as file:
            header = Header(file.frames, file.samplerate, file.channels)
            channels = 1 if mono else file.channels
            resampler = soxr.ResampleStream(header.rate, rate, channels) if header.rate != rate else None
            for block, is_last in _blocks(path, file, *span_s):
                samples = block.mean(1, keepdims=True) if mono and header.channels > 1 else block
                spool.write(resampler.resample_chunk(samples, is_last).tobytes() if resampler else samples.data)
        if not spool.tell():
            raise BadAudio(path, f"is shorter than one sample at {rate} Hz")
        yield Decoded(spool, channels, header)


def _blocks(
    path: Path, file: soundfile.SoundFile | M4aFile, start_s: float, end_s: float | None
) -> Iterator[tuple[NDArray[np.float32], bool]]:
    position = round(start_s * file.samplerate)
    end = file.frames if end_s is None else min(max(round(end_s * file.samplerate), position + 1), file.frames)
    if position >= file.frames:
        raise BadAudio(path, f"ends at {file.frames / file.samplerate:g} s, {PAST_THE_END}")
    if position:
        file.seek(position)
    while position < end:
        block = file.read(min(BLOCK_FRAMES, end - position), "float32", always_2d=True)
        if not len(block):
            raise BadAudio(path, f"is truncated: it has {position:,} of its {file.frames:,} samples")
        if not file.subtype.startswith("PCM") and not np.isfinite(block).all():
            raise BadAudio(path, "has samples that are NaN or infinite")
        position += len(block)
        yield block, position == end


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile | M4aFile]:
    if not path.is_file():
        raise BadAudio(path, "is missing")
    if not path.stat().st_size:
        raise BadAudio(path, "is empty")
    with (_opened_m4a if path.suffix.lower() == M4A else _opened_sound)(path) as file:
        if not file.frames:
            raise BadAudio(path, "is empty: it has no samples")
        if file.frames > MAX_HOURS * 3600 * file.samplerate:
            raise BadAudio(path, f"is longer than the limit of {MAX_HOURS} hours")
        yield file


@contextmanager
def _opened_m4a(path: Path) -> Iterator[M4aFile]:
    try:
        import av
    except ImportError as error:
        raise InputError(f"Reading {path} {NEEDS_PYAV}") from error
    try:
        # From a file object and as MP4 alone, since FFmpeg would follow a name like a URL, or a playlist.
        with path.open("rb") as stream, av.open(stream, "r", format="mp4") as container:
            if not container.streams.audio:
                raise BadAudio(path, "has no audio stream")
            yield M4aFile(container)
    except av.FFmpegError as error:
        raise BadAudio(path, f"is corrupt or truncated ({error.strerror})") from error


@contextmanager
def _opened_sound(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with _for_libsndfile(path) as source, soundfile.SoundFile(source) as file:
            _check_whole(path, file)
            yield file
    except soundfile.LibsndfileError as error:
        raise BadAudio(path, f"is corrupt or truncated ({error.error_string.strip(' .') or 'no detail'})") from error


@contextmanager
def _for_libsndfile(path: Path) -> Iterator[Any]:
    """Yield a local path, or a file whose errors are raised afterwards. In a callback, they would pass for its end."""
    if isinstance(path, Path):
        yield path
        return
    errors: list[Exception] = []

    def readinto(buffer: Any) -> int:
        try:
            return 0 if errors else int(file.readinto(buffer))
        except Exception as error:
            errors.append(error)
            return 0

    with path.open("rb") as file:
        try:
            yield SimpleNamespace(readinto=readinto, seek=file.seek, tell=file.tell)
        finally:
            if errors:
                raise errors[0]


def _check_whole(path: Path, file: soundfile.SoundFile) -> None:
    # libsndfile reads a truncated file as a shorter one, and guesses the length of an MP3 that does not state it.
    if missing := _missing_bytes(path):
        raise BadAudio(path, f"is truncated: the last {missing:,} bytes of its samples are missing")
    if file.format == "MP3" and not _states_its_length(path):
        raise BadAudio(path, "is an MP3 with no header for its length, so it cannot be read whole. Convert it to FLAC")
    if file.frames == 2**63 - 1 or re.search("end-of-stream|ended unexpectedly", file.extra_info, re.IGNORECASE):
        raise BadAudio(path, "is truncated: its stream has no end")


def _missing_bytes(path: Path) -> int:
    """Return how many bytes shorter the sample chunk of a WAV, RF64 or AIFF file is than its header says."""
    with path.open("rb") as file:
        if (order := BYTE_ORDERS.get(file.read(12)[:4])) is None:
            return 0
        long_size = 0
        while len(head := file.read(8)) == 8:
            name, size, start = head[:4], int.from_bytes(head[4:], order), file.tell()
            if name == b"ds64":
                long_size = int.from_bytes(file.read(16)[8:], order)
            elif name in (b"data", b"SSND"):
                size = long_size if size == 2**32 - 1 or UNKNOWN_SIZE <= size <= 2**31 else size
                return max(start + size - file.seek(0, os.SEEK_END), 0)
            file.seek(start + size + size % 2)
    return 0


def _states_its_length(mp3: Path) -> bool:
    with mp3.open("rb") as file:
        tag = file.read(10)
        file.seek(10 + sum(byte << 7 * k for k, byte in enumerate(tag[:5:-1])) if tag.startswith(b"ID3") else 0)
        return bool(re.search(b"Xing|Info", file.read(4096)))
