"""Reading text a line at a time, as people really save it."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import BufferedIOBase
from pathlib import Path

from fastexp.support.errors import InputError

MAX_LINE_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
GZIP_FAULTS = (gzip.BadGzipFile, EOFError, zlib.error)


def read_lines(path: Path, *, strip: bool = True) -> Iterator[str]:
    """The lines of UTF-8 text, plain or gzipped, without a BOM. `strip` removes white space from their ends.

    Only LF ends a line: a lone CR, U+2028 or U+0085 inside a sentence would otherwise shift one side of a corpus.
    """
    number = 0
    with _inflated(path) as file:
        try:
            while line := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if line := line.removeprefix(codecs.BOM_UTF8):  # Joined files have a BOM on later lines too.
                    text = _decode(line, path, number)
                    yield text.strip() if strip else text
        except GZIP_FAULTS as error:
            raise InputError(f"{path}: the gzip data is cut short or damaged after line {number} ({error}).") from error


def exceeds(path: Path, n_bytes: int, n_lines: int) -> bool:
    """Whether the text has more of either. It holds nothing, and leaves damage for `read_lines` to name."""
    with _inflated(path) as file, suppress(*GZIP_FAULTS):
        while min(n_bytes, n_lines) >= 0 and (block := file.read(MAX_LINE_BYTES)):
            n_bytes, n_lines = n_bytes - len(block), n_lines - max(block.count(b"\n"), block.count(b"\r"))
    return min(n_bytes, n_lines) < 0


@contextmanager
def _inflated(path: Path) -> Iterator[BufferedIOBase]:
    with path.open("rb") as raw, gzip.open(raw) if raw.peek(2).startswith(GZIP_MAGIC) else nullcontext(raw) as file:
        yield file


def _decode(line: bytes, path: Path, number: int) -> str:
    if len(line) > MAX_LINE_BYTES:
        raise InputError(
            f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
            "End each line with LF or CRLF."
        )
    if number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path}, line 1: the file is UTF-16. Save it as UTF-8.")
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
