"""How often a sweep claims a difference in speed where there is none, and how often it finds one of 30%.

Each sweep trains, for each seed in turn, a baseline, an unchanged copy, and a copy whose steps take 30% longer.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.scorecard import Scorecard
from fastexp.datasets import CriteoTask
from fastexp.protocols import StepOutput
from fastexp.report.finding import find_runs
from fastexp.report.speedup import estimate_speedup

SLOWDOWN = 0.3
OVERRIDES = [
    "dataset=criteo",
    "impl=reference",
    "trainer.max_steps=60",
    "trainer.threads=1",
    "task._target_=benchmarks.calibration.Task",
]


class Task(CriteoTask):
    """Before each step it idles for `slowdown` times as long as the step before took."""

    def __init__(
        self, model: Any, loss: Any, table_sizes: Any, encoding: Any, vocabulary: Any, slowdown: float
    ) -> None:
        super().__init__(model, loss, table_sizes=table_sizes, encoding=encoding, vocabulary=vocabulary)
        self._slowdown, self._began = slowdown, time.perf_counter()

    def forward(self, batch: Any, step: int) -> StepOutput:
        now = time.perf_counter()
        while step > 1 and time.perf_counter() < now + self._slowdown * (now - self._began):
            pass
        self._began = time.perf_counter()
        return super().forward(batch, step)


def sweep(n_seeds: int) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        grid = [f"seed=range({n_seeds})", f"+task.slowdown=0,0,{SLOWDOWN}", f"hydra.sweep.dir='{folder}'"]
        subprocess.run(
            [sys.executable, "-m", "fastexp.train", "-m", *OVERRIDES, *grid], capture_output=True, check=True
        )
        runs, outcomes = find_runs([Path(folder)])[0], Counter[str]()
        for name, n_pairs in [("several seeds", n_seeds), ("one pair", 1)]:
            same, slower = (estimate_speedup([*zip(runs[::3], runs[k::3], strict=True)][:n_pairs]) for k in (1, 2))
            assert same
            assert slower
            outcomes.update(
                {f"{name}, false claims": not same.low <= 1 <= same.high, f"{name}, found": slower.high < 1}
            )
            print(f"{name}: {same.low:.2f} to {same.high:.2f}, and {slower.low:.2f} to {slower.high:.2f}", flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    outcomes = sum((sweep(arguments.seeds) for _ in range(arguments.sweeps)), Counter[str]())
    print("By the first pair alone:", {name: outcomes[f"one pair, {name}"] for name in ("false claims", "found")})
    card, n_sweeps = Scorecard(), arguments.sweeps
    card.figure("False claims", outcomes["several seeds, false claims"], "", at_most=n_sweeps // 10)
    card.figure("Slowdowns found", outcomes["several seeds, found"], "", at_least=0.9 * n_sweeps)
    sys.exit(not card.passed)


if __name__ == "__main__":
    main()
