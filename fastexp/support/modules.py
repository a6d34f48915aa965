"""Telling a user's own modules from installed libraries, and finding those that one of them imports."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path

LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def is_library(file: str) -> bool:
    return file.startswith(LIBRARY_FOLDERS)


def source_files(module: str) -> list[Path]:
    """An imported module's file, and the user's own files that it imports, even inside functions or through others."""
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
