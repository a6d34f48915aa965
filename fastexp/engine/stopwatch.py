"""Where the time goes."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

from fastexp.support.devices import Clock

T = TypeVar("T")
Lap = dict[str, float]
LOSS_SPAN = "loss"
TIMED_STEPS = 200
"""The loss is timed in the first steps only, since the hooks slow a small model's step by a few percent."""


class Stopwatch:
    """Seconds by phase. A phase inside another counts for the inner one alone."""

    def __init__(self, device: torch.device) -> None:
        self.totals: Lap = defaultdict(float)
        """Of the laps that have been collected."""
        self.n_laps = 0
        self._clock = Clock(device)
        self._open: list[str] = []
        self._since = self._clock.mark()
        self._spans: list[tuple[str, Any, Any]] = []
        self._laps: deque[list[tuple[str, Any, Any]]] = deque()

    def phase(self, name: str) -> "Stopwatch":
        # For a `with` statement. A generator would cost several times as much, ten times a step.
        self._charge()
        self._open.append(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._charge()
        self._open.pop()

    def iterate(self, name: str, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, with the wait for each charged to a phase."""
        iterator = iter(items)
        while True:
            with self.phase(name):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def mark(self) -> Any:
        return self._clock.mark()

    def add_span(self, name: str, start: Any) -> None:
        """Record a span from that mark until now. It also counts for whatever phase it lies in."""
        self._spans.append((name, start, self._clock.mark()))

    def end_lap(self) -> None:
        self._laps.append(self._spans)
        self._spans, self.n_laps = [], self.n_laps + 1

    def collect(self, *, wait: bool) -> Iterator[Lap]:
        """Yield the ended laps, in order, as far as the device has finished them."""
        while self._laps and (not self._laps[0] or self._clock.has_passed(self._laps[0][-1][2], wait=wait)):
            lap: Lap = defaultdict(float)
            for name, start, end in self._laps.popleft():
                seconds = self._clock.seconds(start, end)
                lap[name] += seconds
                self.totals[name] += seconds
            yield dict(lap)

    def _charge(self) -> None:
        now = self._clock.mark()
        if self._open:
            self._spans.append((self._open[-1], self._since, now))
        self._since = now


def n_compiled_graphs() -> int:
    """Count this process's compiled graphs. A step in which the number rises says nothing about speed."""
    return counters["stats"]["unique_graphs"]


def time_loss(loss: nn.Module, watch: Stopwatch) -> None:
    """Time the loss alone. Its backward pass lasts from its own gradient to that of its first input which has one."""
    starts: list[Any] = []

    def start(*_: Any) -> None:
        starts.append(watch.mark())

    def stop(*_: Any) -> None:
        if starts:
            watch.add_span(LOSS_SPAN, starts.pop())

    def before_forward(*_: Any) -> None:
        if watch.n_laps < TIMED_STEPS:
            start()
        else:
            for hook in hooks:
                hook.remove()

    def after_forward(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        stop()
        sources = [value for value in inputs if isinstance(value, Tensor) and value.grad_fn]
        if sources and isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(start)
            sources[0].register_hook(stop)

    hooks = loss.register_forward_pre_hook(before_forward), loss.register_forward_hook(after_forward)
