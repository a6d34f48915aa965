"""The token-budget sampler's set-up and one epoch, beside its floor: shuffling the items and making lists of them."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import interleaved_times, median_ratio, spread_ms, target
from fastexp.protocols import Side
from fastexp.samplers import ShuffleSampler, TokenBudgetSampler
from fastexp.support.machine import describe_machine

N_PAIRS, MAX_TOKENS = 1_000_000, 8000


def one_epoch(lengths: NDArray[np.int64], impl: Side) -> list[list[int]]:
    return list(TokenBudgetSampler(lengths, MAX_TOKENS, impl=impl))


def main() -> None:
    generator = np.random.default_rng(0)
    source = generator.gamma(3, 10, N_PAIRS)
    lengths = np.stack([source, source * generator.lognormal(0, 0.2, N_PAIRS)], 1).clip(1, 250).astype(np.int64)
    assert one_epoch(lengths, "reference") == one_epoch(lengths, "optimized")
    calls: dict[str, Callable[[], object]] = {
        "reference": partial(one_epoch, lengths, "reference"),
        "optimized": partial(one_epoch, lengths, "optimized"),
        "floor": partial(list, ShuffleSampler(N_PAIRS, 256)),
    }
    times = interleaved_times(calls, rounds=5)
    print(f"{describe_machine()}\n\n{N_PAIRS:,} pairs, {MAX_TOKENS:,} tokens a batch: median ms (quartiles)")
    for name, values in times.items():
        print(f"  {name:12} {spread_ms(values):>28}")
    sys.exit(not target("speed-up", median_ratio(times["reference"], times["optimized"]), at_least=10))


if __name__ == "__main__":
    main()
