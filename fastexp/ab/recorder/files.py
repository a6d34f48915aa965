"""Keeping a script from changing the user's files: what it writes goes to a private copy, which it then reads.

Folders are really made, since compiled code writes into them unseen. They are hidden from the other runs, and those
that stay empty are removed at the end.
"""

import builtins
import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from typing import Any

from .settings import Settings

MADE_FOLDERS = "made"
"""In the scratch folder: a link to each folder that a run has made."""
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_open, _lstat, _mkdir, _scandir = open, os.lstat, os.mkdir, os.scandir


class Overlay:
    def __init__(self, settings: Settings) -> None:
        self._root, self._made = f"{settings.own}/files", f"{settings.scratch}/{MADE_FOLDERS}"
        self._deleted = f"{settings.own}/deleted"
        self._open_folders = tuple(f"{folder}/" for folder in ("/dev", "/proc", settings.scratch, *settings.caches))
        self._checkout = f"{settings.moved[1]}/" if settings.moved else ()  # It links to the user's files.

    def patch_python(self) -> None:
        builtins.open = io.open = wraps(_open)(lambda *args, **kwargs: self._open(*args, **kwargs))
        patches: dict[str, Callable[..., Any]] = {
            "open": self._os_open,
            "mkdir": self._mkdir,
            "listdir": self._listdir,
            "scandir": self._scandir,
            **dict.fromkeys(("stat", "lstat", "access", "readlink", "listxattr", "getxattr"), self._look),
            **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), self._edit),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("link", "symlink"), self._link),
            **dict.fromkeys(("unlink", "remove", "rmdir"), self._remove),
        }
        for name, patch in patches.items():
            if hasattr(os, name):
                _replace(os, name, patch)
        _replace(shutil, "rmtree", self._remove)

    def patch_torch(self, torch: Any) -> None:
        """Its compiled code opens these files."""
        self._redirect(torch._C.PyTorchFileWriter, "__init__", 1, self.to_write)
        self._redirect(torch._C.PyTorchFileReader, "__init__", 1, self.to_read)
        self._redirect(torch._C.ScriptModule, "save", 1, self.to_write)
        self._redirect(torch._C, "import_ir_module", 1, self.to_read)
        if torch.distributed.is_available():
            self._redirect(torch.distributed.FileStore, "__init__", 1, self.to_write)

    def patch_safetensors(self, safetensors: Any) -> None:
        self._redirect(safetensors, "serialize_file", 1, self.to_write)
        self._redirect(safetensors, "safe_open", 0, self.to_read)

    def to_read(self, path: Any) -> Any:
        """A path that does not exist, for what this run has deleted or another has made."""
        if not (copy := self._copy_of(path)):
            return path
        if _exists(copy):
            return path if _is_folder(copy) and _exists(path) else copy
        return copy if self._is_hidden(path) else path

    def to_write(self, path: Any, *, keeps_content: bool = False) -> Any:
        copy = self._copy_of(path)
        if not copy or not _exists(os.path.dirname(os.path.abspath(path))):
            return path
        _make_folders(os.path.dirname(copy))
        if keeps_content and not _exists(copy) and _exists(self.to_read(path)):
            with _open(path, "rb") as source, _open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
        return copy

    def _redirect(self, owner: Any, name: str, position: int, redirect: Callable[[Any], Any]) -> None:
        def patch(original: Any, *args: Any, **kwargs: Any) -> Any:
            args = tuple(redirect(value) if k == position else value for k, value in enumerate(args))
            named = {key: redirect(kwargs[key]) for key in ("filename", "file_name") if key in kwargs}
            return original(*args, **kwargs | named)

        _replace(owner, name, patch)

    def _is_hidden(self, path: Any) -> bool:
        full = os.path.abspath(os.fsdecode(path))
        if _exists(_mark(self._made, full)):
            return True
        while _exists(self._deleted) and full != "/":
            if _exists(_mark(self._deleted, full)):
                return True
            full = os.path.dirname(full)
        return False

    def _hide(self, path: Any) -> None:
        if _exists(path):
            _make_folders(_mark(self._deleted, path))

    def _copy_of(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = os.path.abspath(os.fsdecode(path))
        is_open = f"{full}/".startswith(self._open_folders) and not full.startswith(self._checkout)
        return None if is_open or "/__pycache__" in full else self._root + full

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("opener"):  # An opener calls os.open itself.
            reads = not set(mode) & set("wax+")
            file = self.to_read(file) if reads else self.to_write(file, keeps_content="w" not in mode)
        return _open(file, mode, *args, **kwargs)

    def _os_open(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and not _is_folder(path):
            keeps = not flags & os.O_TRUNC
            path = self.to_write(path, keeps_content=keeps) if flags & WRITING_FLAGS else self.to_read(path)
        return original(path, flags, *args, **kwargs)

    def _look(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.to_read(path) if kwargs.get("dir_fd") is None else path, *args, **kwargs)

    def _edit(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if self._copy_of(path) and _is_folder(path):
            return None
        return original(self.to_write(path, keeps_content=True), *args, **kwargs)

    def _listdir(self, original: Any, path: Any = ".") -> Any:
        if isinstance(path, bytes) or not self._copy_of(path):
            return original(path)
        with self._scandir(_scandir, path) as entries:
            return [entry.name for entry in entries]

    def _scandir(self, original: Any, path: Any = ".") -> Any:
        copy = None if isinstance(path, bytes) else self._copy_of(path)
        if not copy or not (_is_folder(copy) or _exists(self._deleted)):
            return original(self.to_read(path))
        real = {entry.name: entry for entry in original(self.to_read(path)) if self.to_read(entry.path) == entry.path}
        own = {entry.name: entry for entry in original(copy)} if _is_folder(copy) else {}
        return _Entries((own | real).values())

    def _mkdir(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (copy := self._copy_of(path)) or kwargs.get("dir_fd") is not None or _exists(self.to_read(path)):
            original(path, *args, **kwargs)
            return
        if not _exists(path):
            with suppress(FileExistsError):
                os.symlink(os.path.abspath(path), _mark(self._made, path))
            with suppress(FileExistsError):
                original(path, *args, **kwargs)
        _make_folders(copy)

    def _rename(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        is_folder = _is_folder(src)
        if self._copy_of(dst) and is_folder:
            os.makedirs(dst, exist_ok=True)
        if is_folder and (copy := self._copy_of(src)):
            _make_folders(copy)
        original(self.to_write(src, keeps_content=not is_folder), self.to_write(dst), **kwargs)
        if self._copy_of(src):
            self._hide(src)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        # A link to one of the user's files would let a later write through, so it leads to a copy.
        if self._copy_of(dst) and (original.__name__ == "link" or os.path.isabs(src)) and not _is_folder(src):
            src = self.to_write(src, keeps_content=True)
        original(src, self.to_write(dst), *args, **kwargs)

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not (copy := self._copy_of(path)):
            original(path, *args, **kwargs)
            return
        if _exists(copy) or not _exists(self.to_read(path)):  # If it is missing, this raises as it should.
            original(copy, *args, **kwargs)
        self._hide(path)


class _Entries:
    """As os.scandir returns them."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: object) -> None: ...

    __enter__, __exit__ = __iter__, close


def _mark(folder: str, path: Any) -> str:
    return f"{folder}/{hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()}"


def _replace(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    """`patch` gets the original first."""
    original = getattr(owner, name)

    @wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    setattr(owner, name, patched)


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: Any) -> bool:
    return _exists(f"{os.fsdecode(path)}/.")


def _make_folders(path: str) -> None:
    if not _exists(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            _mkdir(path)
