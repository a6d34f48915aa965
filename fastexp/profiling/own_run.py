"""`trainer.profile_steps`: a trace of some steps of this process, and their summary."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from fastexp.profiling import times
from fastexp.profiling.clock import WARMUP_STEPS, StepWindow
from fastexp.profiling.sampler import Sampler, py_spy
from fastexp.profiling.showing import as_text, write
from fastexp.profiling.stacks import allow_sampling_by
from fastexp.profiling.summary import Memory, Profile
from fastexp.support.errors import InputError
from fastexp.support.memory import own_peak_rss_mb
from fastexp.support.terminal import NOTICE, log


class _OwnSteps(StepWindow):
    def __init__(self, folder: Path, n_steps: int, stack: ExitStack) -> None:
        super().__init__(n_steps, traces=True, ends_steps=False)
        self._folder, self._stack = folder, stack
        self._sampler: Sampler | None = None
        self._notes = ["For lines, install the extra `profile`."]

    def on_window(self, busy_cores: float) -> None:
        program = py_spy()
        try:
            if program:
                sampler = Sampler(program, os.getpid(), busy_cores=busy_cores)
                self._sampler, self._notes = self._stack.enter_context(sampler), []
        except InputError as error:
            self._notes = [str(error)]

    def on_end(self, record: dict[str, Any]) -> None:
        self.uninstall()
        if record["n_timed"]:
            profile = Profile("fastexp train", Path.cwd(), Memory(own_peak_rss_mb(), "so far"), notes=self._notes)
            profile.add_times(record, times.in_steps(record, self._sampler.stop() if self._sampler else {}))
            write([profile], self._folder)
            log.log(NOTICE, as_text([profile]))


@contextmanager
def profiling(trace_file: Path, n_steps: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. The first steps, which compile, are left out."""
    allow_sampling_by(os.getpid())
    schedule = torch.profiler.schedule(wait=WARMUP_STEPS - 1, warmup=1, active=n_steps, repeat=1)
    with ExitStack() as stack:
        trace = stack.enter_context(
            torch.profiler.profile(
                schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(str(trace_file))
            )
        )
        window = _OwnSteps(trace_file.parent, n_steps, stack)
        window.install()

        def after_step() -> None:
            if not window.is_over:
                window.end_step()
            trace.step()
            if window.n_steps == WARMUP_STEPS:  # The trace has taken a while to start.
                window.restart()

        try:
            yield after_step
        finally:
            window.finish(was_cut=True)
    if not trace_file.exists():
        log.warning(f"There is no trace, since the profiler leaves out the first {WARMUP_STEPS} steps.")
