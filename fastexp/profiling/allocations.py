"""In a script's process: tracking allocations with memray, and finding the variables that grow."""

import atexit
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .stacks import is_users

SUFFIX = ".memray"
MOST_OBJECTS, MOST_DEPTH, MOST_ENTERED, MOST_NODES = 50_000, 6, 256, 1_000_000
CONTAINERS = (list, tuple, set, deque, dict)


class Tracking:
    """Each stretch of the run goes to a file PID-NUMBER. The first begins with the process."""

    def __init__(self, folder: Path, memray_in: str) -> None:
        self._folder, self._tracker, self._number = folder, None, 0
        before = set(sys.modules)
        sys.path.insert(0, memray_in)  # The script's environment need not have it.
        try:
            import memray
        except ImportError:  # It was built for another Python.
            self._memray = None
        else:
            self._memray = memray
        del sys.path[0]
        for name in set(sys.modules) - before:  # The script must get its own release of what memray has imported.
            if not name.startswith("memray") and (getattr(sys.modules[name], "__file__", "") or "").startswith(
                memray_in
            ):
                del sys.modules[name]
        self.next_stretch()
        atexit.register(self.stop)

    def next_stretch(self) -> None:
        self.stop()
        self.pid = os.getpid()
        if self._memray:
            file, summed = (
                self._folder / f"{self.pid}-{self._number}{SUFFIX}",
                self._memray.FileFormat.AGGREGATED_ALLOCATIONS,
            )
            file.unlink(missing_ok=True)  # After an exec.
            self._tracker = self._memray.Tracker(file, file_format=summed, memory_interval_ms=1000)
            # In the thread that starts it, memray cuts as many frames off every stack as there were then.
            starter = threading.Thread(target=self._tracker.__enter__)
            starter.start()
            starter.join()

    def stop(self) -> None:
        if self._tracker and self.pid == os.getpid():  # A fork inherits none.
            gc.collect()
            self._tracker.__exit__(None, None, None)
            self._number += 1
        self._tracker = None


class Variable(NamedTuple):
    name: str
    files: list[str]
    """The user's files through which it is reached."""
    size: int
    """A container's length, or the number of nodes in a tensor's graph."""
    has_graph: bool
    item_bytes: int = 0
    """Of the arrays in a container's last item."""


def variables() -> dict[str, Variable]:
    """Return the containers and the tensors with graphs that the user's running functions can reach, by their paths."""
    waiting: deque[tuple[tuple[str, ...], str, tuple[str, ...], Any]] = deque()
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        for name, value in {**frame.f_globals, **frame.f_locals}.items() if is_users(file) else ():
            if not name.startswith("__"):
                waiting.append(((f"{file} {name}",), name, (file,), value))
        frame = frame.f_back

    found, seen = {}, set[int]()
    while waiting and len(seen) < MOST_OBJECTS:
        path, name, files, value = waiting.popleft()
        if id(value) in seen or issubclass(type(value), (str, int, float, type, ModuleType, FunctionType)):
            continue
        seen.add(id(value))
        if _is_tensor(value):
            if value.grad_fn:
                found[repr(path)] = Variable(name, list(files), _n_nodes(value.grad_fn), True)
            continue
        if issubclass(type(value), CONTAINERS):
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            last = next(reversed(dict.values(value) if isinstance(value, dict) else list(value)), None)
            found[repr(path)] = Variable(name, list(files), len(value), *_holds(last))
            inner = [(str(key), name, item) for key, item in islice(items, MOST_ENTERED)]
        else:
            inner = [(key, key, item) for key, item in _attributes(value).items()]
            own = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
            files = (own, *files) if is_users(own) and own not in files else files
        if len(path) < MOST_DEPTH:
            waiting.extend(((*path, key), shown, files, item) for key, shown, item in inner)
    return found


def growing(*snapshots: Mapping[str, Variable]) -> list[Variable]:
    """Return the variables that are larger in each snapshot than in the one before."""
    common = [path for path in snapshots[-1] if all(path in snapshot for snapshot in snapshots)]
    sizes = {path: [snapshot[path].size for snapshot in snapshots] for path in common}
    return [snapshots[-1][path] for path in common if sizes[path] == sorted(set(sizes[path]))]


def _attributes(value: Any) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):  # Without running the object's own code.
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].Tensor)


def _holds(value: Any) -> tuple[bool, int]:
    """Return whether the value or one of its items has a graph, and the bytes of those that are arrays."""
    inner: Iterable[Any] = value.values() if isinstance(value, dict) else value if type(value) in CONTAINERS else ()
    items = [value, *islice(inner, MOST_ENTERED)]
    tensors = [x for x in items if _is_tensor(x)]
    arrays = [x for x in items if type(x).__module__ == "numpy" and hasattr(x, "nbytes")]
    n_bytes = sum(x.numel() * x.element_size() for x in tensors) + sum(x.nbytes for x in arrays)
    return any(x.grad_fn for x in tensors), n_bytes


def _n_nodes(root: Any) -> int:
    seen, waiting = {root}, [root]
    while waiting and len(seen) < MOST_NODES:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return len(seen)
