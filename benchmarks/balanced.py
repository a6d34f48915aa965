"""The balanced sampler's set-up and one epoch, beside OML's and PML's."""

import argparse
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import in_fresh_process, interleaved_times, median_ratio, spread_ms, target
from benchmarks.metric_peers import oml_sampler, pml_sampler
from fastexp.samplers import BalancedSampler
from fastexp.support.machine import describe_machine
from fastexp.support.memory import own_peak_rss_mb

N_LABELS, N_INSTANCES, ITEMS_PER_LABEL = 64, 4, 20
SAMPLERS: dict[str, Callable[..., Iterable[Any]]] = {
    "OML": oml_sampler,
    "PML": pml_sampler,
    "reference": partial(BalancedSampler, impl="reference"),
    "optimized": BalancedSampler,
}


def make_labels(n_items: int) -> NDArray[np.int64]:
    labels = np.arange(n_items)
    labels //= ITEMS_PER_LABEL
    np.random.default_rng(0).shuffle(labels)
    return labels


def one_epoch(name: str, labels: NDArray[np.int64]) -> None:
    deque(SAMPLERS[name](labels, N_LABELS, N_INSTANCES), maxlen=0)


def cost(n_items: int, in_seconds: bool) -> float:
    labels = make_labels(n_items)
    before, start = own_peak_rss_mb(), time.perf_counter()
    one_epoch("optimized", labels)
    return time.perf_counter() - start if in_seconds else own_peak_rss_mb() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    print(describe_machine())
    labels = make_labels(1_000_000)
    times = interleaved_times({name: partial(one_epoch, name, labels) for name in SAMPLERS}, parser.parse_args().rounds)
    print("\n1,000,000 items, 50,000 labels: median ms (quartiles)")
    for name, values in times.items():
        print(f"  {name:10} {spread_ms(values):>32}")
    met = [
        target(f"against {peer}", median_ratio(times[peer], times["optimized"]), at_least=50) for peer in ("OML", "PML")
    ]
    print("10,000,000 items, 500,000 labels")
    met.append(target("time", in_fresh_process(cost, 10_000_000, True), at_most=3, unit=" s"))
    met.append(target("added memory", in_fresh_process(cost, 10_000_000, False), at_most=200, unit=" MiB"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
