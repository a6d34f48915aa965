"""Python stacks, in the one form in which all profilers' are compared."""

import ctypes
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parents[1]
HOOKS_FILE, CLOCK_FILE = str(PACKAGE / "support/step_hooks.py"), str(PACKAGE / "profiling/clock.py")
OURS = (HOOKS_FILE, f"{PACKAGE}/profiling/", f"{PACKAGE}/ab/")
PR_SET_PTRACER = 0x59616D61


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""From the outermost frame."""


def current_stack() -> Stack:
    frames: list[Frame] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return without_hooks(frames[::-1])


def as_stack(frames: Iterable[Sequence[Any]]) -> Stack:
    return tuple(Frame(file, line or 0, function.rpartition(".")[2]) for file, line, function in frames)


def without_hooks(frames: Iterable[Frame]) -> Stack:
    return tuple(x for x in frames if not x.file.startswith(OURS) and not x.file.endswith("_dynamo/eval_frame.py"))


def is_users(file: str) -> bool:
    """Return whether a file is neither installed, nor Python's, nor generated."""
    if any(mark in file for mark in ("-packages/", "/lib/python3", "/compiled-by-ab/", "/torchinductor_")):
        return False
    return file == "<string>" or (file.endswith(".py") and not file.startswith(OURS))


def allow_sampling_by(pid: int) -> None:
    """Let that process's children read this process and its forks. Ubuntu by default lets only a parent do so."""

    def allow() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)

    if sys.platform == "linux":
        allow()
        os.register_at_fork(after_in_child=allow)
