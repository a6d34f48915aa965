"""Keeping a script from changing the user's files: what it writes goes to a private copy, which it then reads.

Folders are really made, since compiled code writes into them unseen. They are hidden from the other runs, and those
that stay empty are removed at the end.
"""

import builtins
import errno
import hashlib
import io
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from .settings import Settings

MADE_FOLDERS = "made"
"""In the scratch folder: a link to each folder that a run has made."""
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_open, _lstat, _mkdir, _listdir, _unlink = open, os.lstat, os.mkdir, os.listdir, os.unlink


class Overlay:
    def __init__(self, settings: Settings) -> None:
        self._root, self._made = f"{settings.own}/files", f"{settings.scratch}/{MADE_FOLDERS}"
        self._open_folders = tuple(f"{folder}/" for folder in ("/dev", "/proc", settings.scratch, *settings.caches))
        self._checkout = f"{settings.moved[1]}/" if settings.moved else ()  # It links to the user's files.

    def patch_python(self) -> None:
        builtins.open = io.open = wraps(_open)(lambda *args, **kwargs: self._open(*args, **kwargs))
        patches: dict[str, Callable[..., Any]] = {
            "open": self._os_open,
            "mkdir": self._mkdir,
            "listdir": self._listdir,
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
        def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            return original(obj, self.to_write(f), *args, **kwargs)

        _replace(torch.serialization, "save", save)
        torch.save = torch.serialization.save

    def patch_safetensors(self, safetensors: Any) -> None:
        def save(original: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return original(tensors, self.to_write(filename), *args, **kwargs)

        def load(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return original(self.to_read(filename), *args, **kwargs)

        _replace(safetensors, "serialize_file", save)
        _replace(safetensors, "safe_open", load)

    def to_read(self, path: Any) -> Any:
        copy = self._copy_of(path)
        if copy and _exists(copy):
            return path if _is_folder(copy) and _exists(path) else copy
        # Another run's new folder must not be seen, so this gives a path that does not exist.
        return copy if copy and _exists(self._mark_of(path)) else path

    def to_write(self, path: Any, *, keeps_content: bool = False) -> Any:
        copy = self._copy_of(path)
        if not copy or not _exists(os.path.dirname(os.path.abspath(path))):
            return path
        _make_folders(os.path.dirname(copy))
        if keeps_content and not _exists(copy) and _exists(path):
            with _open(path, "rb") as source, _open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
        return copy

    def _copy_of(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = os.path.abspath(os.fsdecode(path))
        is_open = f"{full}/".startswith(self._open_folders) and not full.startswith(self._checkout)
        return None if is_open or "/__pycache__" in full else self._root + full

    def _mark_of(self, path: Any) -> str:
        return f"{self._made}/{hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()}"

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

    def _listdir(self, original: Any, path: Any = ".") -> list[Any]:
        if isinstance(path, bytes) or not (copy := self._copy_of(path)) or not _is_folder(copy):
            return list(original(path))
        return list(dict.fromkeys([*(original(path) if _exists(path) else []), *_listdir(copy)]))

    def _mkdir(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (copy := self._copy_of(path)) or kwargs.get("dir_fd") is not None or _exists(self.to_read(path)):
            original(path, *args, **kwargs)
            return
        with suppress(FileExistsError):
            os.symlink(os.path.abspath(path), self._mark_of(path))
        with suppress(FileExistsError):
            original(path, *args, **kwargs)
        _make_folders(copy)

    def _rename(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        if self._copy_of(src) and _is_folder(src):
            _make_folders(self._copy_of(src) or "")
            os.makedirs(dst, exist_ok=True)
        original(self.to_write(src, keeps_content=True), self.to_write(dst), **kwargs)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        # A link to one of the user's files would let a later write through, so it leads to a copy.
        if self._copy_of(dst) and (original.__name__ == "link" or os.path.isabs(src)) and not _is_folder(src):
            src = self.to_write(src, keeps_content=True)
        original(src, self.to_write(dst), *args, **kwargs)

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not (copy := self._copy_of(path)):
            original(path, *args, **kwargs)
        elif _exists(copy):
            original(copy, *args, **kwargs)
        elif not _exists(path) and not any(args) and not kwargs.get("ignore_errors"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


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
