"""What a timed run has in place of the recorder."""

import os
import threading
from typing import Any

import torch
from torch.optim import Optimizer

from ...support.devices import Clock
from ...support.step_hooks import StepHooks
from .settings import RecorderSettings, write_record


class ScriptClock(StepHooks):
    """Times a run. To wait for the GPU at each step would hide what the host gains meanwhile, so it waits once."""

    def __init__(self, settings: RecorderSettings) -> None:
        super().__init__()
        self._n_wanted = settings.n_ticks
        self._clock = Clock(torch.device("cpu"))
        self._marks: list[Any] = []

    def before_backward(self, tensors: Any) -> None:
        self._follow([tensors] if isinstance(tensors, torch.Tensor) else tensors)

    def _begin_update(self, optimizer: Optimizer) -> None:
        self._follow(optimizer.param_groups[0]["params"])
        super()._begin_update(optimizer)

    def _follow(self, tensors: Any) -> None:
        """Take the device that trains. It need not be the current one."""
        if not self._marks and isinstance(first := next(iter(tensors), None), torch.Tensor):
            self._clock = Clock(first.device)

    def tick(self) -> None:
        super().tick()
        clock = self._clock
        self._marks.append(clock.mark() if self.n_ticks < self._n_wanted else clock.last_mark())
        if self.n_ticks < self._n_wanted:
            return
        times = [clock.seconds(self._marks[0], mark) for mark in self._marks]
        record = {"times": times, "pid": os.getpid(), "device": clock.device.type, "peak_device_mb": 0}
        if clock.device.type == "cuda":
            record["device"] = torch.cuda.get_device_name(clock.device)
            record["peak_device_mb"] = sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))) >> 20
        write_record(self.rank, record | {"n_ranks": self.n_ranks})
        threading.Event().wait()  # The command reads this process's memory, and then kills it.
