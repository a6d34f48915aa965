"""A run that is only timed."""

import os
import time

import torch

from .hooks import StepHooks
from .settings import Settings


class Clock(StepHooks):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._times: list[float] = []

    def tick(self) -> None:
        on_gpu = torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
        self._times.append(time.perf_counter())
        if self.n_ticks == self.settings.n_ticks:
            device, peak = (torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()) if on_gpu else ("cpu", 0)
            self.channel.ask(
                {
                    "kind": "times",
                    "times": self._times,
                    "pid": os.getpid(),
                    "device": device,
                    "peak_device_mb": peak / 2**20,
                }
            )
