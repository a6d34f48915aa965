"""The user's code, the libraries and the files that a run has read, by which later commands tell what has changed."""

import ast
import os
import site
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from fastexp.support.config_keys import named_targets
from fastexp.support.files import digest_file, digest_json, file_stamp

# Telling a user's own modules from installed libraries, and finding those that one of them imports.

LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def is_library(file: str) -> bool:
    return file.startswith(LIBRARY_FOLDERS)


def source_files(module: str) -> list[Path]:
    """Return an imported module's file, and the user's files that it imports, even in functions or through others."""
    loaded = sys.modules.get(module)
    waiting, files = [(Path(getattr(loaded, "__file__", None) or ""), getattr(loaded, "__package__", None))], []
    for file, package in waiting:
        if file.is_file() and file not in files:
            files.append(file)
            waiting += [(Path(spec.origin or ""), spec.parent) for spec in _own_imports(file, package)]
    return files


def _own_imports(file: Path, package: str | None) -> Iterator[ModuleSpec]:
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            names = [base, *(f"{base}{'.' if node.module else ''}{name}" for name in names)]
        for name in names:
            with suppress(ImportError, ValueError):  # It is optional, or a function and no module.
                name = resolve_name(name, package)
                if _is_own(name.partition(".")[0]) and (spec := find_spec(name)):
                    yield spec


def _is_own(package: str) -> bool:
    spec = None if package == "fastexp" else find_spec(package)
    return spec is not None and not any(map(is_library, spec.submodule_search_locations or [spec.origin or ""]))


# The code, the libraries and the files that a run has read, by which a later command can tell what has changed.

Sources = dict[str, dict[str, str]]
"""The `file` and the `digest` of each module, by its name."""
PACKAGE = Path(__file__).parents[1]
UNTRACKED = ("fastexp", "torch", "__main__", "__mp_main__", "_remote_module_non_scriptable")
"""Not by their files. torch writes some modules, such as the last, into temporary folders."""
MOST_FILES_OF_A_KIND = 100
"""More files with one suffix are a Dataset's items, which have a digest of their own."""
SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
CACHING_MODULES = ("importlib.", "_frozen_importlib", "numba.", "triton.", "torch._inductor", "torch._dynamo")


def loaded_sources(config: Mapping[str, Any]) -> Sources:
    """Return every imported module that is no installed library, unless the config names a class of that library.

    fastexp counts as one source, and torch is known by its version.
    """
    named = {target.partition(".")[0] for target in named_targets(config)}
    sources: Sources = {"fastexp": {"digest": _package_digest()}}
    for name, module in list(sys.modules.items()):
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if not isinstance(file, str) or package in UNTRACKED:
            continue
        if package in named or not is_library(file):
            sources |= _entry(name, Path(file))
    return sources


def edited(sources: Sources) -> list[str]:
    """Return the names of the sources that a run would now find changed, or gone."""
    return [name for name, source in sources.items() if _digest_now(name, source) != source["digest"]]


def _entry(name: str, file: Path) -> Sources:
    return {name: {"file": str(file.absolute()), "digest": digest_file(file)}} if file.is_file() else {}


def _digest_now(name: str, source: dict[str, str]) -> str | None:
    if name == "fastexp":
        return _package_digest()
    file = _locate(name, Path(source["file"]))
    return digest_file(file) if file.is_file() else None


def _locate(name: str, before: Path) -> Path:
    """Return where an import would find the module now, since the project may have been copied. Nothing is imported."""
    package, *below = name.split(".")
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            if not below and spec.origin:
                return Path(spec.origin)
            within = before.parts[-len(below) - (before.stem == "__init__") :]
            for folder in spec.submodule_search_locations or ():
                if Path(folder, *within).is_file():
                    return Path(folder, *within)
    return before


@cache
def installed_libraries() -> dict[str, str]:
    """Return, for the top-level name of each installed package, the versions of the distributions that hold it."""
    versions = {distribution.name: distribution.version for distribution in metadata.distributions()}
    holders = metadata.packages_distributions()
    return {name: " ".join(sorted({str(versions.get(holder)) for holder in holders[name]})) for name in holders}


def loaded_libraries() -> dict[str, str]:
    return {name: version for name, version in installed_libraries().items() if name in sys.modules}


def upgraded(libraries: Mapping[str, str]) -> list[str]:
    """Return those that now have another version, or are gone."""
    return [name for name, version in libraries.items() if installed_libraries().get(name) != version]


class FileWatch:
    """Collects the `file_stamp` of each file that the user's code opens for reading through Python, in a `with` block.

    Files under the `ignored` folders are left out, and so are those that the job has written itself.
    """

    _current: "FileWatch | None" = None
    _is_hooked = False

    def __init__(self, ignored: Sequence[Path]) -> None:
        self._ignored = (*SYSTEM_FOLDERS, *(f"{folder}{os.sep}" for folder in ignored))
        self._stamps: dict[str, str | None] = {}
        self._n_by_suffix: Counter[str] = Counter()

    def __enter__(self) -> "FileWatch":
        if not FileWatch._is_hooked:  # An audit hook cannot be removed.
            sys.addaudithook(FileWatch._audit)
        FileWatch._current, FileWatch._is_hooked = self, True
        return self

    def __exit__(self, *_: object) -> None:
        FileWatch._current = None

    @property
    def stamps(self) -> dict[str, str]:
        """By the path as it was given. A file that is gone again was a temporary one."""
        return {name: stamp for name, stamp in self._stamps.items() if stamp and Path(name).exists()}

    @staticmethod
    def _audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and FileWatch._current and not isinstance(arguments[0], int):
            FileWatch._current._note(Path(os.fsdecode(arguments[0])), flags=arguments[2])

    def _note(self, path: Path, flags: int) -> None:
        name, suffix, place = str(path), path.suffix, str(path.absolute())
        if name in self._stamps or self._n_by_suffix[suffix] >= MOST_FILES_OF_A_KIND or suffix in (".py", ".pyc"):
            return
        if place.startswith(self._ignored) or is_library(place) or not _is_called_by_user():
            return
        self._stamps[name] = None  # First, since taking the stamp opens it again.
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            self._n_by_suffix[suffix] += 1
            self._stamps[name] = file_stamp(path)


def _is_called_by_user() -> bool:
    """Return whether the user's code is opening the file, and not an import or a compiler that reads its cache."""
    for frame, _ in traceback.walk_stack(None):
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module.startswith((*CACHING_MODULES, "fastexp.jobs.training")):
            return False
        if is_users(module, file):
            return True
    return False


def is_users(module: str, file: str) -> bool:
    return module.partition(".")[0] not in UNTRACKED and Path(file).is_absolute() and not is_library(file)


@cache
def _package_digest() -> str:
    """Digest fastexp's own code, but for the reports, which have no part in a run."""
    files = sorted(file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE / "report")
    return digest_json([digest_file(file) for file in files])
