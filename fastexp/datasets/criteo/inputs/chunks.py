"""Text, plain or gzipped, in chunks of whole lines."""

import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.formats.text import GZIP_FAULTS, GZIP_MAGIC

CHUNK_BYTES = 1 << 22
MAX_LINE_BYTES = 1 << 16
NEWLINE = ord("\n")


class Chunk(NamedTuple):
    text: NDArray[np.uint8]
    """Whole lines, each ending in LF."""
    unterminated: bool = False
    """The file's last line is here, and was given its LF."""
    failure: str | None = None
    """Why the file cannot be read beyond this chunk."""
    rest: bytes = b""
    """With a failure, the start of the line at which it came."""


class _Tee(io.RawIOBase):
    def __init__(self, file: io.FileIO, observe: Callable[[Any], object]) -> None:
        self._file, self._observe = file, observe

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer) or 0
        self._observe(memoryview(buffer)[:count])
        return count


def read_chunks(
    path: Path, skip: int = 0, observe: Callable[[Any], object] = len, size: int | None = None
) -> Iterator[Chunk]:
    """The text after its first `skip` bytes. `observe` sees every byte of the file itself, in order."""
    size = size or CHUNK_BYTES
    with io.FileIO(path) as file:
        is_gzip = file.read(2) == GZIP_MAGIC
        file.seek(0)
        tee = _Tee(file, observe)
        read = gzip.GzipFile(fileobj=tee).readinto1 if is_gzip else tee.readinto
        rest = b""
        while True:
            buffer = np.empty(len(rest) + skip + size + 1, np.uint8)
            buffer[: len(rest)] = np.frombuffer(rest, np.uint8)
            filled, failure = len(rest), None
            try:
                while filled < len(buffer) - 1 and (count := read(buffer.data[filled:-1])):
                    filled += count
            except GZIP_FAULTS as error:
                failure = f"the gzip data is cut short or damaged ({error})"
            at_end = filled < len(buffer) - 1
            text, skip = buffer[skip:filled], 0
            ending = text[-MAX_LINE_BYTES:].tobytes()
            rest = ending.rpartition(b"\n")[2]
            if len(rest) == MAX_LINE_BYTES:
                rest = text.tobytes().rpartition(b"\n")[2]
                failure = f"the line is longer than the limit of {MAX_LINE_BYTES >> 10} KiB"

            if failure is None and at_end and rest:
                buffer[filled] = NEWLINE
                yield Chunk(buffer[filled - len(text) : filled + 1], unterminated=True)
            else:
                yield Chunk(text[: len(text) - len(rest)], failure=failure, rest=rest)
            if failure or at_end:
                return
