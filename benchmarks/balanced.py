"""The balanced sampler's set-up and one epoch, beside OML's and PML's."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.metric_peers import oml_sampler, pml_sampler
from benchmarks.scorecard import Scorecard, main
from fastexp.samplers import BalancedSampler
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


def run(card: Scorecard) -> None:
    labels = make_labels(1_000_000)
    calls: dict[str, Callable[[], object]] = {name: partial(one_epoch, name, labels) for name in SAMPLERS}
    times = interleaved_times(calls | {"floor": partial(np.argsort, labels)}, rounds=3)
    card.faster("An epoch of a million items", times["optimized"], "OML", times["OML"], at_least=100)
    card.faster("", times["optimized"], "PML", times["PML"], at_least=50)
    card.faster("", times["optimized"], "the reference", times["reference"])
    card.costs("", times["optimized"], "an `argsort` of the labels", times["floor"])
    card.figure("Of ten million", in_fresh_process(cost, 10_000_000, True), " s", at_most=3)
    card.figure("", in_fresh_process(cost, 10_000_000, False), " MiB", at_most=200)


if __name__ == "__main__":
    main(run)
