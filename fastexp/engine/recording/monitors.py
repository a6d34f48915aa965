"""The optional views of a run: TensorBoard's logs, and a profiler's trace."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastexp.support.config_keys import flatten
from fastexp.support.errors import InputError
from fastexp.support.terminal import log

UNPROFILED_STEPS = 3


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise InputError("trainer.tensorboard needs the extra of that name: pip install tensorboard") from error
        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)  # Hides what a resume redoes.

    def add(self, group: str, step: int, values: Mapping[str, Any]) -> None:
        for name, value in flatten(values).items():
            if isinstance(value, float):
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()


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
