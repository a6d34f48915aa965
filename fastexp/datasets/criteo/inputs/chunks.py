"""Text, plain or compressed, in chunks of whole lines."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.formats.text import Unreadable, noticing_damage, open_bytes

CHUNK_BYTES = 1 << 22
MAX_LINE_BYTES = 1 << 16
NEWLINE = ord("\n")


class Chunk(NamedTuple):
    text: NDArray[np.uint8]  # whole lines, each ending in LF
    unterminated: bool = False  # whether the chunk ends the file, and its final LF had to be added
    failure: str | None = None  # why the file cannot be read beyond this chunk
    rest: bytes = b""  # after a failure, the start of the line where it occurred

    @property
    def is_damaged(self) -> bool:
        """Whether reading or decompression failed, as opposed to a line being too long."""
        return self.failure is not None and len(self.rest) < MAX_LINE_BYTES


def read_chunks(
    path: Path, skip: int = 0, observe: Callable[[Any], object] = len, size: int | None = None
) -> Iterator[Chunk]:
    """Yield the text after its first `skip` bytes. `observe` receives the file's bytes as stored on disk, in order."""
    size = size or CHUNK_BYTES
    with open_bytes(path, observe) as file:
        rest = b""
        while True:
            buffer = np.empty(len(rest) + skip + size + 1, np.uint8)
            buffer[: len(rest)] = np.frombuffer(rest, np.uint8)
            filled, failure = len(rest), None
            try:
                with noticing_damage():
                    while filled < len(buffer) - 1 and (count := file.readinto1(buffer.data[filled:-1])):
                        filled += count
            except Unreadable as error:
                failure = str(error)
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
