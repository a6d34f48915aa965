"""How often a sweep claims a difference in speed where there is none, and how often it finds a slowdown of 15%.

Every sweep is a real command. Half of those of a run against itself share the machine with a busy program.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks.scorecard import Scorecard
from fastexp.datasets import CriteoTask
from fastexp.protocols import StepOutput

SLOWDOWN = 0.15
OVERRIDES = ["dataset=criteo", "impl=reference", "trainer.max_steps=60", "task._target_=benchmarks.calibration.Task"]
BUSY = """
import random, time
while True:
    until = time.monotonic() + random.expovariate(1)
    while time.monotonic() < until:
        sorted(random.random() for _ in range(20_000))
    time.sleep(random.expovariate(3))
"""
"""It takes about three quarters of a core, in bursts of a second."""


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


@contextmanager
def busy_program() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY]) as program:
        try:
            yield
        finally:
            program.kill()


def sweep(slowdown: float, *, is_busy: bool) -> dict[str, Any]:
    """Return the speed-up that it reports."""
    with tempfile.TemporaryDirectory() as folder, busy_program() if is_busy else nullcontext():
        grid = [f"+task.slowdown=0,{slowdown}", "compare.over=task.slowdown"] if slowdown else ["+task.slowdown=0,0"]
        command, began = [sys.executable, "-m", "fastexp.train", "-m", *OVERRIDES, *grid], time.monotonic()
        subprocess.run([*command, f"hydra.sweep.dir='{folder}'"], capture_output=True, check=True)
        speedup: dict[str, Any] = json.loads(Path(folder, "comparison.json").read_text())["pairs"][0]["speedup"]
    figures = "{median:.3f} ({low:.3f} to {high:.3f}) in {n} rounds".format(**speedup)
    print(
        f"slowdown {slowdown}, {'busy' if is_busy else 'idle'}: {figures}, {time.monotonic() - began:.0f} s", flush=True
    )
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=20, help="of each of the three kinds")
    n_sweeps, card = parser.parse_args().sweeps, Scorecard()
    kinds = {"idle": (0, False), "busy": (0, True), "slower": (SLOWDOWN, False)}
    found: dict[str, list[dict[str, Any]]] = {kind: [] for kind in kinds}
    for _ in range(n_sweeps):
        for kind, (slowdown, is_busy) in kinds.items():
            found[kind].append(sweep(slowdown, is_busy=is_busy))
    for kind in ("idle", "busy"):
        error = math.sqrt(sum(math.log(speedup["median"]) ** 2 for speedup in found[kind]) / n_sweeps)
        card.figure(f"Root mean square error, {kind}", 100 * error, "%")
    n_false = sum(not speedup["low"] <= 1 <= speedup["high"] for speedup in found["idle"] + found["busy"])
    card.figure(f"False claims in {2 * n_sweeps}", n_false, "", at_most=n_sweeps // 5)
    card.figure(
        f"Slowdowns found in {n_sweeps}", sum(x["high"] < 1 for x in found["slower"]), "", at_least=0.8 * n_sweeps
    )
    sys.exit(not card.passed)


if __name__ == "__main__":
    main()
