"""Public names that are imported on first use, so that light commands do not pay for torch."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """A module-level `__getattr__` for `package`, given the module that defines each name. Subpackages load too."""

    def load(name: str) -> object:
        if name in modules:
            return getattr(import_module(modules[name], package), name)
        if name.isidentifier() and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
