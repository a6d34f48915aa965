"""Digests of the code that a run has executed, by which a later command can tell that it has been edited."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastexp.result import Sources
from fastexp.support.config_keys import flatten
from fastexp.support.files import digest_file, digest_json
from fastexp.support.modules import is_library

PACKAGE = Path(__file__).parents[2]
UNTRACKED = ("fastexp", "torch", "__main__", "__mp_main__", "_remote_module_non_scriptable")
"""Not by their files. torch writes some modules, such as the last, into temporary folders."""


def loaded_sources(config: Mapping[str, Any]) -> Sources:
    """Every imported module that is no installed library, unless the config names a class of that library.

    fastexp counts as one source, and torch is known by its version.
    """
    targets = [value for key, value in flatten(config).items() if key.endswith("._target_")]
    named = {str(target).partition(".")[0] for target in targets}
    sources: Sources = {"fastexp": {"digest": _package_digest()}}
    for name, module in list(sys.modules.items()):
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if not isinstance(file, str) or package in UNTRACKED:
            continue
        if package in named or not is_library(file):
            sources |= _entry(name, Path(file))
    return sources


def edited(sources: Sources) -> list[str]:
    """The names of those that a run would now find changed, or gone."""
    return [name for name, source in sources.items() if _digest_now(name, source) != source["digest"]]


def _entry(name: str, file: Path) -> Sources:
    return {name: {"file": str(file.absolute()), "digest": digest_file(file)}} if file.is_file() else {}


def _digest_now(name: str, source: dict[str, str]) -> str | None:
    if name == "fastexp":
        return _package_digest()
    file = _locate(name, Path(source["file"]))
    return digest_file(file) if file.is_file() else None


def _locate(name: str, before: Path) -> Path:
    """Where an import would find the module now, since the project may have been copied. Nothing is imported."""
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
def _package_digest() -> str:
    """Without the reports, which have no part in a run."""
    files = sorted(file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE / "report")
    return digest_json([digest_file(file) for file in files])
