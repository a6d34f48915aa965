"""A run that is only timed."""

import os
import threading
import time
from typing import Any

import torch

from .hooks import StepHooks
from .settings import Settings, write_record


class Clock(StepHooks):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._n_wanted = settings.n_ticks
        self._times: list[float] = []
        self._events: list[Any] = []

    def tick(self) -> None:
        super().tick()
        self._times.append(time.perf_counter())
        if torch.cuda.is_initialized():  # To wait for the card at each step would hide what the host gains meanwhile.
            self._events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        if self.n_ticks < self._n_wanted:
            return
        record = {"times": self._times, "pid": os.getpid(), "device": "cpu", "peak_device_mb": 0}
        if len(self._events) == self.n_ticks:
            torch.cuda.synchronize()
            record["times"] = [self._events[0].elapsed_time(event) / 1e3 for event in self._events]
            record |= {
                "device": torch.cuda.get_device_name(),
                "peak_device_mb": torch.cuda.max_memory_allocated() >> 20,
            }
        write_record(self.rank, record | {"n_ranks": self.n_ranks})
        threading.Event().wait()  # The command reads this process's memory, and then kills it.
