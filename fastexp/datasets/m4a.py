"""Reading M4A, which libsndfile cannot, through PyAV."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

M4A = ".m4a"
NEEDS_PYAV = "needs PyAV, the extra `m4a` of fastexp: pip install av"
AAC_FRAME = 1024


def can_read(path: Path) -> bool:
    """Whether PyAV is installed, and the file starts as an M4A does."""
    with path.open("rb") as file:
        return file.read(8)[4:] == b"ftyp" and find_spec("av") is not None


class M4aFile:
    """The first audio stream of an open PyAV container, with what `audio.py` uses of a `soundfile.SoundFile`."""

    subtype = "AAC"

    def __init__(self, container: Any) -> None:
        stream = container.streams.audio[0]
        self.samplerate, self.channels = stream.rate, stream.channels
        self.frames = round((stream.duration or 0) * stream.time_base * stream.rate)
        self._blocks = self._decode(container, stream)
        self._held = np.empty((0, self.channels), np.float32)

    def seek(self, position: int) -> None:
        """Forwards, by decoding, since a frame of AAC depends on the one before it."""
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
