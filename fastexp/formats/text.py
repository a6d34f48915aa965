"""Reading text, plain or compressed, in chunks of whole lines."""

import codecs
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from fastexp.support.errors import InputError

CHUNK_BYTES, SMALL_CHUNK_BYTES, MAX_LINE_BYTES = 1 << 22, 1 << 16, 1 << 20
CACHED_BYTES = 1 << 19  # Text is worked on in parts that stay in a core's cache.
COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst")
COMPRESSED = r"(\.gz|\.bz2|\.xz|\.zst)?"
"""A pattern for the end of a file's name."""
NEWLINE, CR = b"\n\r"

Text = NDArray[np.uint8]
Observer = Callable[[Any], object]
Counter = Callable[[Text, int], int]


class Chunk(NamedTuple):
    text: Text
    """Whole lines, each ending in LF."""
    first_line: int
    n_lines: int
    unterminated: bool = False
    """Whether it ends the file, and its last LF had to be added."""

    def lines(self, path: Path) -> list[str]:
        """Decode the lines, without their LF, and without the BOM that joined files have on later lines too."""
        try:
            text = str(self.text.data, "utf-8-sig")
        except UnicodeDecodeError as error:
            before, byte = error.object[: error.start].decode(), error.object[error.start]
            raise self._not_utf8(path, before, f"the byte 0x{byte:02x} is not valid UTF-8") from error
        if "\0" in text:
            raise self._not_utf8(path, text[: text.index("\0")], "a NUL byte is no text")
        return text.replace("\n\ufeff", "\n").split("\n")[:-1]

    def _not_utf8(self, path: Path, before: str, problem: str) -> InputError:
        line, column = self.first_line + before.count("\n"), len(before.rpartition("\n")[2]) + 1
        return InputError(
            f"{path}, line {line}, column {column}: {problem}. If it is UTF-16 or Latin-1, save it as UTF-8."
        )


def read_lines(path: Path, *, strip: bool = True) -> Iterator[str]:
    """Yield the lines of UTF-8 text. `strip` removes white space from their ends.

    Only LF ends a line: a lone CR, U+2028 or U+0085 inside a sentence would otherwise shift one side of a corpus.
    """
    for chunk in read_chunks(path, size=SMALL_CHUNK_BYTES):
        lines = chunk.lines(path)
        if len(lines[0]) > MAX_LINE_BYTES:  # Only a chunk's first line can be longer than a chunk.
            raise _too_long(path, chunk.first_line)
        yield from map(str.strip, lines) if strip else lines


def count(text: Text, byte: int) -> int:
    return sum(int(np.count_nonzero(text[k : k + CACHED_BYTES] == byte)) for k in range(0, len(text), CACHED_BYTES))


def read_chunks(
    path: Path, skip_lines: int = 0, observe: Observer = len, size: int | None = None, count: Counter = count
) -> Iterator[Chunk]:
    """Yield the lines after the first `skip_lines`. `observe` receives the file's bytes as stored on disk, in order.

    `count` may be a quicker equal of this module's.
    """
    for chunk in _whole_lines(path, observe, size or CHUNK_BYTES, count):
        text, n_skipped = chunk.text, min(max(skip_lines + 1 - chunk.first_line, 0), chunk.n_lines)
        if n_skipped:
            text = text[np.flatnonzero(text == NEWLINE)[n_skipped - 1] + 1 :]
        elif chunk.first_line == 1 and text[:3].tobytes() == codecs.BOM_UTF8:
            text = text[3:]
        if len(text):
            yield Chunk(text, chunk.first_line + n_skipped, chunk.n_lines - n_skipped, chunk.unterminated)


def _whole_lines(path: Path, observe: Observer, size: int, count: Counter) -> Iterator[Chunk]:
    rest, line, ends_in_cr = np.empty(0, np.uint8), 1, False
    with path.open("rb") as raw, xopen(io.BufferedReader(Observed(raw, observe)), "rb", threads=0) as file:
        while True:
            buffer = np.empty(len(rest) + size + 1, np.uint8)
            buffer[: len(rest)] = rest
            try:
                text = buffer[: _fill(file, buffer.data[:-1], len(rest))]
            except (MemoryError, InputError):
                raise
            except Exception as error:  # The decompressors share no base class for their errors.
                problem = f"the compressed data is cut short or damaged ({error})"
                raise InputError(f"{path}, at or after line {line}: {problem}.") from error
            end = _end_of_last_line(text)
            ends_in_cr = ends_in_cr or (line == 1 and not end and CR in text[:-2])  # As Excel for the Mac saves it.
            if ends_in_cr:
                text[text == CR] = NEWLINE
                end = _end_of_last_line(text)
            n_lines, is_last = count(text, NEWLINE), len(text) < len(buffer) - 1
            if is_last and end < len(text):
                buffer[len(text)] = NEWLINE
                yield Chunk(buffer[: len(text) + 1], line, n_lines + 1, unterminated=True)
            else:
                yield Chunk(text[:end], line, n_lines)
            if is_last:
                return
            rest, line = text[end:], line + n_lines
            if len(rest) > MAX_LINE_BYTES:
                raise _too_long(path, line)


def _fill(file: Any, buffer: memoryview, filled: int) -> int:
    while filled < len(buffer) and (n_bytes := file.readinto1(buffer[filled:])):
        filled += n_bytes
    return filled


def _end_of_last_line(text: Text) -> int:
    start = max(len(text) - SMALL_CHUNK_BYTES, 0)
    found = text[start:].tobytes().rfind(b"\n")
    return start + found + 1 if found >= 0 else text.tobytes().rfind(b"\n") + 1


def _too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")


class Observed(io.RawIOBase):
    """It has no name, so xopen goes by the content: browsers unpack a .gz as they download it, and keep its name."""

    def __init__(self, file: Any, observe: Observer) -> None:
        self._file, self._observe = file, observe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        n_bytes = int(self._file.readinto1(buffer))
        self._observe(memoryview(buffer)[:n_bytes])
        return n_bytes
