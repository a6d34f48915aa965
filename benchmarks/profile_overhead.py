"""By how much `fastexp profile` slows a script's steps: python -m benchmarks.profile_overhead SCRIPT ARGUMENTS…

The script runs in this process, and the clock and py-spy are on for every other turn of its steps. It must keep
torch's threads busy, and have no loader workers.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastexp.profiling.clock import WARMUP_STEPS, PhaseClock
from fastexp.profiling.sampler import Sampler, py_spy
from fastexp.profiling.stacks import allow_sampling_by
from fastexp.support.step_hooks import replace

TURN_S, ROUNDS = 0.4, 30


class Turns:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._clock = sampler, PhaseClock()
        self._clock.n_steps = WARMUP_STEPS
        self._ends: list[float] = []
        self._means: list[float] = []
        self._sampler._process.send_signal(signal.SIGSTOP)

    def between_steps(self) -> None:
        self._ends.append(time.perf_counter())
        if len(self._ends) < 3 or self._ends[-1] - self._ends[0] < TURN_S:
            return
        self._means.append(np.diff(self._ends[1:]).mean())  # A turn's first step has the switch in it.
        self._ends = self._ends[-1:]
        is_on = len(self._means) % 2
        self._clock.install() if is_on else self._clock.uninstall()
        self._sampler._process.send_signal(signal.SIGCONT if is_on else signal.SIGSTOP)
        if len(self._means) == 2 * ROUNDS + 3:
            off, on = np.array(self._means[2::2]), np.array(self._means[3::2])
            low, median, high = np.percentile(2 * on / (off[:-1] + off[1:]), [25, 50, 75])
            print(f"A step of {1e3 * np.median(off):.3g} ms takes {median:.3f}× ({low:.3f} to {high:.3f}) the time.")
            sys.exit()


def main() -> None:
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    allow_sampling_by(os.getpid())
    with Sampler(py_spy() or "py-spy", os.getpid(), busy_cores=torch.get_num_threads(), with_children=False) as sampler:
        turns = Turns(sampler)

        # The clock's hooks cannot change while they run, so the switch waits for the gradients to be cleared.
        def zero_grad(original: Any, *args: Any, **kwargs: Any) -> None:
            if updated:
                updated.clear()
                turns.between_steps()
            original(*args, **kwargs)

        updated: list[bool] = []
        register_optimizer_step_post_hook(lambda *_: updated.append(True))
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            replace(owner, "zero_grad", zero_grad)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
