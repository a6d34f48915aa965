"""The token-budget sampler's set-up and one epoch, beside its floor: shuffling the items and making lists of them."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.protocols import Side
from fastexp.samplers import ShuffleSampler, TokenBudgetSampler

N_PAIRS, MAX_TOKENS = 1_000_000, 8000


def one_epoch(lengths: NDArray[np.int64], impl: Side) -> list[list[int]]:
    return list(TokenBudgetSampler(lengths, MAX_TOKENS, impl=impl))


def run(card: Scorecard) -> None:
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
    card.faster("An epoch of a million pairs", times["optimized"], "the reference", times["reference"], at_least=10)
    card.costs("", times["optimized"], "a plain shuffle", times["floor"])


if __name__ == "__main__":
    main(run)
