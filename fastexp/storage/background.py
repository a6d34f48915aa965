"""Writing on other threads, so that the thread that puts blocks in order does little else."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Run = Callable[..., object]
"""Calls its first argument with the others: at once, as `operator.call` does, or later."""


def write_at(path: Path, offset: int, *blocks: Any) -> None:
    """Write into a file, which is created if need be, and never shortened."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666)) as file:
        file.seek(offset)
        file.writelines(blocks)


@contextmanager
def in_background(pool: Executor, ahead: int) -> Iterator[Run]:
    """At most `ahead` calls are under way at once. All have ended when the block does."""
    pending: deque[Future[Any]] = deque()

    def run(function: Callable[..., object], *arguments: Any) -> None:
        pending.append(pool.submit(function, *arguments))
        if len(pending) > ahead:
            pending.popleft().result()

    try:
        yield run
    finally:
        wait(pending)
    for future in pending:
        future.result()
