"""Interleaved timing, memory in a fresh process, and targets."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def interleaved_times(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds per call. The calls take turns, so that a noisy machine disturbs them alike; round 0 is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in times.items()}


def spread_ms(times: list[float], digits: int = 1) -> str:
    low, median, high = (1e3 * value for value in statistics.quantiles(times, n=4, method="inclusive"))
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def median_ratio(times: list[float], baseline: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def in_fresh_process(function: Callable[..., float], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def target(
    name: str, value: float, *, at_most: float | None = None, at_least: float | None = None, unit: str = "x"
) -> bool:
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    bound = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    print(f"  {'met   ' if met else 'MISSED'} {name}: {value:.2f}{unit} ({bound}{unit})")
    return met
