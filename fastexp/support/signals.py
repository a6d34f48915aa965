"""Ctrl-C, SIGTERM and submitit's signal, which all mean: stop, and lose as little as possible."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

REQUEUE_SIGNAL = getattr(signal, "SIGUSR2", 0)
"""Windows has none."""
STOP_SIGNALS = tuple(filter(None, (signal.SIGINT, signal.SIGTERM, REQUEUE_SIGNAL)))
PARENT_POLL_S = 0.25


class Interruption:
    """The first signal raises KeyboardInterrupt, unless that is deferred. A second Ctrl-C always does.

    Further SIGTERMs do nothing, since a process may get one from its parent and one from a scheduler.
    """

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.pass_on: Callable[[], object] | None = None
        """If it is set, the first signal calls this instead of raising."""
        self._defers = False

    @property
    def requested(self) -> bool:
        return bool(self.received)

    @contextmanager
    def handled(self) -> Iterator[None]:
        self.received.clear()
        may_handle = threading.current_thread() is threading.main_thread()
        heeded = [number for number in STOP_SIGNALS if may_handle and signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._handle) for number in heeded}
        try:
            yield
        finally:
            self.pass_on = None
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self, defers: bool = True) -> Iterator[None]:
        """Let a signal only set `requested` in the block. With False, an inner block takes that back."""
        before, self._defers = self._defers, defers
        try:
            if self.requested and not defers:
                raise KeyboardInterrupt
            yield
        finally:
            self._defers = before

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, insists = not self.requested, number == signal.SIGINT and number in self.received
        self.received.add(number)
        if is_first and self.pass_on:
            self.pass_on()
        elif insists or (is_first and not self._defers):
            raise KeyboardInterrupt


interruption = Interruption()


def is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def exit_with_parent(parent_pid: int, last_words: Callable[[], object] = lambda: None) -> None:
    """End this process soon after that one, however it dies."""

    def watch() -> None:
        while is_alive(parent_pid):
            time.sleep(PARENT_POLL_S)
        try:
            last_words()
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
