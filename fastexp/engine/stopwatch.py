"""Where the time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Stopwatch:
    """Seconds by phase. A phase inside another counts for the inner one alone.

    `synchronize` waits for the device, so that queued work is charged to the phase that queued it.
    """

    def __init__(self, synchronize: Callable[[], None] = lambda: None) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self._lap: dict[str, float] = defaultdict(float)
        self._synchronize = synchronize
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def iterate(self, name: str, items: Iterable[T]) -> Iterator[T]:
        """The items, with the wait for each charged to a phase."""
        iterator = iter(items)
        while True:
            with self.phase(name):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def lap(self) -> dict[str, float]:
        """The phases since the last lap."""
        lap, self._lap = self._lap, defaultdict(float)
        return dict(lap)

    def _charge(self) -> None:
        self._synchronize()
        now = time.perf_counter()
        if self._open:
            self.totals[self._open[-1]] += now - self._since
            self._lap[self._open[-1]] += now - self._since
        self._since = now
