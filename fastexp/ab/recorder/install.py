"""Setting up a new Python process. Libraries are patched when the script imports them, and not before."""

import os
import random
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .files import Overlay
from .ports import move_ports
from .settings import Settings


def install() -> None:
    settings, seed = Settings.read(), int(os.environ.get("RANK", 0))
    overlay = Overlay(settings)
    overlay.patch_python()

    def on_torch(torch: Any) -> None:
        from .clock import Clock
        from .recorder import Recorder

        torch.manual_seed(seed)
        overlay.patch_torch(torch)
        move_ports(torch.distributed, Path(settings.own, "ports"))
        (Clock if settings.n_ticks else Recorder)(settings).install()

    # A script that seeds nothing then repeats itself, and one that seeds later overrules this.
    random.seed(seed)
    actions = {"numpy.random": lambda module: module.seed(seed), "torch": on_torch}
    sys.meta_path.insert(0, _Finder(actions | {"safetensors": overlay.patch_safetensors}, settings))
    if settings.moved:
        sys.path[:] = [_in_checkout(entry, *settings.moved) for entry in sys.path]


class _Finder:
    """Acts after some imports. It also takes a revision's code from its checkout, despite an editable install."""

    def __init__(self, actions: dict[str, Callable[[Any], None]], settings: Settings) -> None:
        self._actions, self._moved = actions, settings.moved

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions and not self._moved:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.origin and self._moved and (origin := _in_checkout(spec.origin, *self._moved)) != spec.origin:
            return spec_from_file_location(name, origin)
        if spec and spec.loader and (action := self._actions.get(name)):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                action(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _in_checkout(path: str, tree: str, checkout: str) -> str:
    """Installed packages stay where they are, even if their environment lies in the working tree."""
    is_own = Path(path).is_relative_to(tree) and not any(map(Path(path).is_relative_to, _installations(tree)))
    return str(Path(checkout, Path(path).relative_to(tree))) if is_own else path


def _installations(tree: str) -> list[Path]:
    folders = [Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent]
    return [folder for folder in folders if not Path(tree).is_relative_to(folder)]
