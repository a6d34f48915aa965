"""Opening text files, plain or compressed, and reading them a line at a time."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from xopen import xopen

from fastexp.support.errors import InputError

BLOCK_BYTES, MAX_LINE_BYTES = 1 << 16, 1 << 20
COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst")
COMPRESSED = f"({'|'.join(map(re.escape, COMPRESSED_ENDINGS))})?"
"""A pattern for the end of a file's name."""
UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
ARCHIVE_MAGIC = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!\x1a")
CR_ALONE = "seems to end its lines with CR alone. Save it with LF or CRLF."


class Unreadable(Exception):
    """Reading or decompressing failed. The caller knows the line, and turns this into an InputError."""


@contextmanager
def open_bytes(path: Path, observe: Callable[[Any], object] = len) -> Iterator[io.BufferedIOBase]:
    """Open a plain, gzip, bzip2, xz or zstd file, by its content. `observe` sees the file's own bytes, in order."""
    with io.FileIO(path) as file, xopen(io.BufferedReader(_Observed(file, observe)), "rb", threads=0) as stream:
        yield cast(io.BufferedIOBase, stream)


@contextmanager
def noticing_damage() -> Iterator[None]:
    """Wrap reads from `open_bytes`. The decompressors share no base class for their errors."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise Unreadable(f"the compressed data is cut short or damaged ({error})") from error


def read_lines(path: Path, *, strip: bool = True) -> Iterator[str]:
    """Yield the lines of UTF-8 text without a BOM. `strip` removes white space from their ends.

    Only LF ends a line: a lone CR, U+2028 or U+0085 inside a sentence would otherwise shift one side of a corpus.
    """
    n_lines = 0
    with open_bytes(path) as file:
        while block := _whole_lines(file, path, n_lines):
            texts = _decode_lines(block, lines := io.BytesIO(block).readlines(), path, n_lines)
            yield from map(str.strip, texts) if strip else texts
            n_lines += len(lines)


def exceeds(path: Path, n_bytes: int, n_lines: int) -> bool:
    """Return whether the text has more of either. It holds nothing, and leaves damage for `read_lines` to name."""
    with open_bytes(path) as file, suppress(Unreadable), noticing_damage():
        while min(n_bytes, n_lines) >= 0 and (block := file.read(MAX_LINE_BYTES)):
            n_bytes, n_lines = n_bytes - len(block), n_lines - max(block.count(b"\n"), block.count(b"\r"))
    return min(n_bytes, n_lines) < 0


def is_archive(start: bytes) -> bool:
    """Return whether these first bytes are those of a zip, 7z, rar or tar archive."""
    return start.startswith(ARCHIVE_MAGIC) or start[257:263] in (b"ustar\0", b"ustar ")


def archive_error(path: Path) -> InputError:
    return InputError(f"{path} is an archive. Unpack it first, and name what was inside.")


def utf16_error(path: Path) -> InputError:
    return InputError(f"{path}, line 1: the file is UTF-16. Save it as UTF-8.")


class _Observed(io.RawIOBase):
    """It has no name, so xopen goes by the content: browsers unpack a .gz as they download it, and keep its name."""

    def __init__(self, file: io.FileIO, observe: Callable[[Any], object]) -> None:
        self._file, self._observe = file, observe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        n_bytes = self._file.readinto(buffer) or 0
        self._observe(memoryview(buffer)[:n_bytes])
        return n_bytes


def _whole_lines(file: io.BufferedIOBase, path: Path, n_before: int) -> bytes:
    """The last is cut short only if it is longer than the limit."""
    try:
        with noticing_damage():
            return file.read(BLOCK_BYTES) + file.readline(MAX_LINE_BYTES + len(codecs.BOM_UTF8) + 1)
    except Unreadable as error:
        raise InputError(f"{path}, after line {n_before}: {error}.") from error


def _decode_lines(block: bytes, lines: list[bytes], path: Path, n_before: int) -> Iterable[str]:
    """Line by line only where `decode_line` may have something to say, since that takes several times as long."""
    may_have_bom = codecs.BOM_UTF8[:1] in block and codecs.BOM_UTF8 in block  # One byte is far quicker to find.
    if n_before and len(block) <= MAX_LINE_BYTES and b"\0" not in block and not may_have_bom:
        with suppress(UnicodeDecodeError):
            return list(map(bytes.decode, lines))
    bare = (line.removeprefix(codecs.BOM_UTF8) for line in lines)  # Joined files have a BOM on later lines too.
    return (decode_line(line, path, number) for number, line in enumerate(bare, n_before + 1) if line)


def decode_line(line: bytes, path: Path, number: int) -> str:
    if number == 1 and is_archive(line):
        raise archive_error(path)
    if number == 1 and line.startswith(UTF16_BOMS):
        raise utf16_error(path)
    if len(line) > MAX_LINE_BYTES:
        raise InputError(
            f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
            "End each line with LF or CRLF."
        )
    try:
        text = line.decode()
    except UnicodeDecodeError as error:
        column = len(line[: error.start].decode()) + 1
        raise InputError(
            f"{path}, line {number}, column {column}: the byte 0x{line[error.start]:02x} is not valid UTF-8. "
            "Save the file as UTF-8."
        ) from error
    if (column := text.find("\0") + 1) > 0:
        raise InputError(f"{path}, line {number}, column {column}: a NUL byte, as in UTF-16. Save the file as UTF-8.")
    return text
