"""Interleaved timing, fresh processes, and real commands."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

SHARED_DATA = Path(os.environ.get("FASTEXP_SHARED", "../shared")).absolute() / "data"
T = TypeVar("T")


def interleaved_times(calls: Mapping[str, Callable[[], object]], rounds: int, per: float = 1) -> dict[str, list[float]]:
    """Seconds a call, over `per`. They take turns, so that a noisy machine disturbs them alike; round 0 warms up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(rounds + 1):
        # In a new order each time, since a call leaves the caches warm for similar code.
        for name in random.Random(number).sample(list(calls), len(calls)):
            start = time.perf_counter()
            calls[name]()
            times[name].append((time.perf_counter() - start) / per)
    return {name: values[1:] for name, values in times.items()}


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_command(command: str, folder: Path, *overrides: str, **paths: Path) -> dict[str, Any]:
    """Its result.json. `paths` are keys, with __ for a dot."""
    quoted = [f"{key.replace('__', '.')}='{path}'" for key, path in (paths | {"hydra.run.dir": folder}).items()]
    done = subprocess.run([sys.executable, "-m", f"fastexp.{command}", *overrides, *quoted], capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    result: dict[str, Any] = json.loads((folder / "result.json").read_text())
    return result
