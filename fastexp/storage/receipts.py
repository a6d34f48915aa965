"""Receipts mark the finished pieces of a preparation, so that a later attempt can reuse them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastexp.support.errors import InputError
from fastexp.support.files import digest_file, read_json, write_json


def write_receipt(path: Path, digests: Mapping[Path, str], time_s: float, **facts: Any) -> None:
    """Mark the files in `digests` as complete. Call this after writing them, with a `path` in the same folder."""
    write_json(path, {"digests": {file.name: digest for file, digest in digests.items()}, "time_s": time_s, **facts})


def read_receipt(path: Path) -> dict[str, Any] | None:
    """Return the receipt if its files match their digests, else None. A power cut may have damaged them."""
    with suppress(FileNotFoundError, InputError, KeyError):
        receipt = read_json(path)
        if all(digest_file(path.with_name(name)) == digest for name, digest in receipt["digests"].items()):
            return receipt
    return None
