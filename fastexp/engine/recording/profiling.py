"""`trainer.profile_steps`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fastexp.support.terminal import log

UNPROFILED_STEPS = 3


@contextmanager
def profiling(path: Path, n_steps: int | None) -> Iterator[torch.profiler.profile | None]:
    """Yields the profiler, if any, to be told of each step. The first steps, which compile, are left out."""
    if not n_steps:
        yield None
        return
    schedule = torch.profiler.schedule(wait=UNPROFILED_STEPS - 1, warmup=1, active=n_steps, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(str(path))
    ) as profile:
        yield profile
    if not path.exists():
        log.warning(f"There is no trace, since the profiler leaves out the first {UNPROFILED_STEPS} steps.")
