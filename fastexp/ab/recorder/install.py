"""Setting up a new Python process. Libraries are patched when the script imports them, and not before."""

import errno
import gc
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ...profiling.allocations import Tracking
from ...profiling.stacks import allow_sampling_by
from .settings import SETTINGS_FILE, ProfilePlan, RecorderSettings, run_folder

LARGE_FILE = 32 << 20


def install() -> None:
    settings, seed = RecorderSettings.read(), int(os.environ.get("RANK", 0))

    def on_torch(torch: Any) -> None:
        torch.manual_seed(seed)
        if settings.profile:
            from .profiler import MemoryRun, TimeRun

            (MemoryRun(plan, tracking) if tracking else TimeRun(plan)).install()
            return
        from .clock import ScriptClock
        from .recorder import ScriptRecorder

        (ScriptClock if settings.n_ticks else ScriptRecorder)(settings).install()

    plan = ProfilePlan(*settings.profile or ())
    tracking = Tracking(run_folder(), plan.memray_in) if plan.memray_in else None
    if plan.sampled_by:
        allow_sampling_by(plan.sampled_by)

    # A script that seeds nothing then repeats itself, and one that seeds later overrules this.
    random.seed(seed)
    os.rename, os.replace = _across_mounts(os.rename), _across_mounts(os.replace)
    actions = {"numpy": _map_privately, "numpy.random": lambda module: module.seed(seed), "torch": on_torch}
    sys.meta_path.insert(0, _Finder(actions, settings))
    if settings.moved:
        sys.path[:] = [_in_checkout(entry, *settings.moved) for entry in sys.path]


def _across_mounts(rename: Any) -> Any:
    """Make a rename fall back on copying. An overlay cannot rename an older folder, or into another overlay."""

    @wraps(rename)
    def move(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options or subprocess.call(["mv", "-fT", "--", src, dst]):
                raise

    return move


def _map_privately(numpy: Any) -> None:
    # np.memmap opens its file for writing by default, and an overlay would copy all of a data set for that.
    original, started = numpy.memmap.__new__, run_folder().joinpath(SETTINGS_FILE).stat().st_mtime

    def new(cls: Any, filename: Any, dtype: Any = numpy.uint8, mode: str = "r+", *args: Any, **kwargs: Any) -> Any:
        if mode == "r+" and isinstance(filename, str | os.PathLike):
            status = Path(filename).stat()
            mode = "c" if status.st_size > LARGE_FILE and status.st_mtime < started else mode
        return original(cls, filename, dtype, mode, *args, **kwargs)

    numpy.memmap.__new__ = staticmethod(new)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Searching its objects for garbage takes a third of torch's start, and a check starts it several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    yield
    gc.freeze()
    if was_enabled:
        gc.enable()


class _Finder:
    """Acts after some imports. It also takes a revision's code from its checkout, despite an editable install."""

    def __init__(self, actions: dict[str, Callable[[Any], None]], settings: RecorderSettings) -> None:
        self._actions, self._moved, self._is_timed = actions, settings.moved, settings.n_ticks or settings.profile

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (name not in self._actions and not self._moved) or name.startswith("fastexp_recorder."):
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.origin and self._moved and (origin := _in_checkout(spec.origin, *self._moved)) != spec.origin:
            return spec_from_file_location(name, origin)
        if spec and spec.loader and (action := self._actions.get(name)):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with _without_collecting() if name == "torch" and not self._is_timed else nullcontext():
                    execute(module)
                    action(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _in_checkout(path: str, tree: str, checkout: str) -> str:
    """Installed packages stay where they are, even if their environment lies in the working tree."""
    is_own = Path(path).is_relative_to(tree) and not any(map(Path(path).is_relative_to, _installations(tree)))
    return str(Path(checkout, Path(path).relative_to(tree))) if is_own else path


def _installations(tree: str) -> list[Path]:
    folders = [Path(sys.prefix), Path(sys.base_prefix)]
    return [folder for folder in folders if not Path(tree).is_relative_to(folder)]
