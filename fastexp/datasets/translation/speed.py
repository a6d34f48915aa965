"""How fast a model translates, from source ids to output ids."""

import time
from collections.abc import Callable

import numpy as np

Sources = list[list[int]]


def measure_speed(translate: Callable[[Sources], object], sources: Sources, n_alone: int) -> dict[str, float]:
    """Time all sources in batches, and `n_alone` evenly spaced ones one at a time.

    `translate` returns lists, so a GPU has finished by then. Evaluation has just warmed up the batches.
    """

    def seconds(some: Sources) -> float:
        start = time.perf_counter()
        translate(some)
        return time.perf_counter() - start

    in_batches = seconds(sources)
    chosen = np.linspace(0, len(sources) - 1, min(n_alone, len(sources))).round().astype(int).tolist()
    _, *alone = (1e3 * seconds([sources[k]]) for k in [0, *chosen])  # The first warms up.
    return {
        "latency_ms": float(np.mean(alone)),
        "sentences_per_s": len(sources) / in_batches,
        "median_latency_ms": float(np.median(alone)),
        "p95_latency_ms": float(np.percentile(alone, 95)),
    }
