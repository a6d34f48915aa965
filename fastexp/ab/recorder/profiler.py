"""What the runs of `fastexp profile` have in place of the recorder. Only the first rank reports."""

import atexit
import os
import threading
import time
from typing import Any

from ...profiling.allocations import Tracking, Variable, growing, variables
from ...profiling.clock import PhaseClock, StepWindow
from .settings import SAMPLING_FILE, ProfilePlan, run_folder, write_record


class TimeRun(StepWindow):
    def __init__(self, plan: ProfilePlan) -> None:
        super().__init__(plan.n_steps, plan.seconds, traces=bool(plan.sampled_by))
        self._is_sampled = plan.sampled_by

    def on_started(self) -> None:
        atexit.register(self.finish, was_cut=False)  # Only now is it known that this process trains.
        if not self.rank:
            write_record(0, {"started": time.time(), "pid": self.pid})

    def on_window(self, busy_cores: float) -> None:
        if not self.rank and self._is_sampled:
            write_record(0, {"window": {"busy_cores": busy_cores, "with_children": bool(self.facts.get("workers"))}})
            while not (run_folder() / SAMPLING_FILE).exists():
                time.sleep(0.005)

    def on_end(self, record: dict[str, Any]) -> None:
        if not self.rank and self.pid == os.getpid():
            write_record(0, record | {"n_ranks": self.n_ranks})
            if record["was_cut"]:
                threading.Event().wait()  # The command reads this process's memory, and then kills it.


class MemoryRun(PhaseClock):
    """Tracks up to the peak's step, and then for a short and a long stretch. What the long one adds is a leak."""

    def __init__(self, plan: ProfilePlan, tracking: Tracking) -> None:
        super().__init__()
        first, short = plan.n_steps or 0, plan.growth_steps
        self._stretch_ends = [first, first + short, first + 4 * short] if first else []
        self._tracking, self._snapshots = tracking, list[dict[str, Variable]]()

    def on_step(self) -> None:
        if self.rank:
            return
        if self.n_steps == 1:
            if self._tracking.pid != os.getpid():
                self._tracking.next_stretch()
            write_record(0, {"pid": self.pid, "sites": {name: sorted(x) for name, x in self.sites.items()}})
        if self.n_steps not in self._stretch_ends:
            return
        self._tracking.stop()
        self._snapshots.append(variables())
        if self.n_steps < self._stretch_ends[-1]:
            self._tracking.next_stretch()
            return
        write_record(0, {"growing": growing(*self._snapshots) if len(self._snapshots) > 1 else []})
        threading.Event().wait()
