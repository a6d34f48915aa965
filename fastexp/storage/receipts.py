"""Finished pieces of a preparation, which a later attempt may keep."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastexp.support.errors import InputError
from fastexp.support.files import digest_file, read_json, write_json


def write_receipt(path: Path, digests: Mapping[Path, str], time_s: float, **facts: Any) -> None:
    """It is written last, beside the piece's files, and marks them as whole."""
    write_json(path, {"digests": {file.name: digest for file, digest in digests.items()}, "time_s": time_s, **facts})


def read_receipt(path: Path) -> dict[str, Any] | None:
    """None unless the piece is whole. Its files are not flushed to the disk, so a power cut may have damaged them."""
    with suppress(FileNotFoundError, InputError, KeyError):
        receipt = read_json(path)
        if all(digest_file(path.with_name(name)) == digest for name, digest in receipt["digests"].items()):
            return receipt
    return None
