"""Opening a store."""

from pathlib import Path
from typing import Any, NoReturn

from fastexp.storage.layout import FORMAT, MANIFEST_ATTRIBUTE, METADATA_FILE, ArrayLayout, chunk_path
from fastexp.storage.reader import RowReader
from fastexp.support.errors import InputError
from fastexp.support.files import check_format, digest_file, read_json

VERIFY_CONTENT_UP_TO_BYTES = 1 << 28
"""Beyond this, reading everything would delay each start noticeably, so only the chunks' sizes are checked."""


class Store:
    """A store whose chunks are all there. Zarr itself would read a lost chunk as zeros."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / METADATA_FILE).is_file():
            problem = f"has no {METADATA_FILE}" if path.is_dir() else "is no folder"
            raise InputError(f"{path} is not a whole store: it {problem}. `python -m fastexp.prepare` builds one.")
        self.manifest: dict[str, Any] = (
            read_json(path / METADATA_FILE).get("attributes", {}).get(MANIFEST_ATTRIBUTE, {})
        )
        check_format(path, self.manifest.get("format"), FORMAT)
        self._layouts = {name: ArrayLayout.from_json(entry) for name, entry in self.manifest["arrays"].items()}
        self._verify()

    def __contains__(self, name: str) -> bool:
        return name in self._layouts

    def __getitem__(self, name: str) -> RowReader:
        return RowReader(self.path / name, self._layouts[name])

    def _verify(self) -> None:
        n_bytes = sum(layout.chunk_bytes * len(layout.chunk_digests) for layout in self._layouts.values())
        for name, layout in self._layouts.items():
            if not (self.path / name / METADATA_FILE).is_file():
                self._refuse(self.path / name / METADATA_FILE, "is missing")
            for index, digest in enumerate(layout.chunk_digests):
                chunk = chunk_path(self.path / name, index, len(layout.shape))
                if not chunk.is_file():
                    self._refuse(chunk, "is missing")
                if (size := chunk.stat().st_size) != layout.chunk_bytes:
                    self._refuse(chunk, f"has {size:,} bytes instead of {layout.chunk_bytes:,}")
                if n_bytes <= VERIFY_CONTENT_UP_TO_BYTES and digest_file(chunk) != digest:
                    self._refuse(chunk, "has changed since it was written")

    def _refuse(self, file: Path, problem: str) -> NoReturn:
        raise InputError(
            f"The store {self.path} is damaged: {file.relative_to(self.path).as_posix()} {problem}. "
            "Delete the store, and it is built again from the raw files."
        )
