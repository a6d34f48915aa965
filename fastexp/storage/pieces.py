"""Work that is done in pieces and kept on disk, so that a later attempt redoes only what is missing or damaged."""

import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from fastexp.support.errors import InputError
from fastexp.support.files import digest_file, digest_json, read_json, write_json


class Made(NamedTuple):
    """What the function that has written a piece returns."""

    facts: dict[str, Any]
    """Anything else that belongs to the piece, as JSON."""
    digests: Mapping[Path, str] = {}
    """Of each file that it has written, at or under the path that it was given."""
    key: str | None = None
    """The piece's key, if that could not be known beforehand."""


class Piece(NamedTuple):
    path: Path
    facts: dict[str, Any]
    earlier_s: float
    """The seconds that an earlier attempt spent on it, or 0 if it is new."""


class Pieces:
    """A folder of pieces. Each is a file or folder named by its key, and a receipt with a digest over all of it.

    Args:
        suffix: Of a piece's name.
        n_at_once: How many are made side by side, and so share their time.
    """

    def __init__(self, folder: Path, suffix: str = "", n_at_once: int = 1) -> None:
        self.folder, self._suffix, self._n_at_once = folder, suffix, n_at_once
        folder.mkdir(parents=True, exist_ok=True)

    def locked(self, name: str = "", *, blocking: bool = True) -> AbstractContextManager[Any]:
        """Keep other processes from the folder, or from the work of that name."""
        return FileLock(self.folder / (f".{name}.lock" if name else ".lock")).acquire(blocking=blocking)

    def get(self, key: str, write: Callable[[Path], Made]) -> Piece:
        return self.find(key) or self.make(key, write)

    def find(self, key: str) -> Piece | None:
        """Return the piece if every bit of it is as it was made."""
        with suppress(OSError, InputError):
            receipt = read_json(self._receipt(key))
            if receipt.pop("digest", None) == digest_json([key, receipt]):
                path = self._path(key)
                if all(digest_file(path / name) == digest for name, digest in receipt["files"].items()):
                    return Piece(path, receipt["facts"], receipt["time_s"])
        return None

    def make(self, key: str, write: Callable[[Path], Made], earlier_s: float = 0) -> Piece:
        """Have `write` create a file or a folder at a temporary path. Any old piece can be read until it returns."""
        partial, start = self.folder / f".{key}.partial", time.perf_counter()
        _remove(partial)
        try:
            made = write(partial)
            key = made.key or key
            self.delete(key)
            if partial.exists():
                partial.rename(self._path(key))
        finally:
            _remove(partial)
        files = {str(file.relative_to(partial)): digest for file, digest in made.digests.items()}
        time_s = earlier_s + (time.perf_counter() - start) / self._n_at_once
        receipt = {"files": files, "facts": made.facts, "time_s": time_s}
        write_json(self._receipt(key), receipt | {"digest": digest_json([key, receipt])})
        return Piece(self._path(key), made.facts, 0)

    def delete(self, key: str) -> None:
        _remove(self._receipt(key))
        _remove(self._path(key))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{self._suffix}"

    def _receipt(self, key: str) -> Path:
        return self.folder / f"{key}.json"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
