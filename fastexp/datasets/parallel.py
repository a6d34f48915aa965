"""Work on a stream, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from threading import Event
from typing import TypeVar

from fastexp.support.terminal import progress

T = TypeVar("T")
R = TypeVar("R")
Workers = int | Executor
"""So many local threads, or a cluster, for which functions, items and results must be picklable."""
TASKS_AHEAD = 10_000


def ordered_map(pool: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Map as `pool.map` does, but with at most `ahead` of them in flight."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_with_progress(
    title: str, function: Callable[[T], R], items: Sequence[T], workers: Workers, stopped: Event | None = None
) -> Iterator[R]:
    # `stopped` is set before the calls under way are waited for, so that long ones can give up.
    ahead = 4 * workers if isinstance(workers, int) else TASKS_AHEAD
    own_pool = ThreadPoolExecutor(workers) if isinstance(workers, int) else nullcontext(workers)
    with own_pool as pool, progress(title, len(items)) as advance:
        try:
            for result in ordered_map(pool, function, items, ahead):
                yield result
                advance(1, "")
        finally:
            if stopped:
                stopped.set()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
