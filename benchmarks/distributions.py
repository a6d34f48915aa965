"""How often `check_distribution` alarms on right random rewrites, and how often it finds wrong ones."""

import argparse
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastexp import check_distribution

FALSE_ALARM_RATE, POWER = 0.001, 0.95


class Rewrite(NamedTuple):
    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    make_input: Callable[[], Any]
    is_right: bool


def multinomial(p: Tensor) -> Tensor:
    return torch.multinomial(p, 1)[:, 0]


def gumbel_max(p: Tensor) -> Tensor:
    return (p.log() - (-torch.rand_like(p).log()).log()).argmax(1)


def favouring_one_class(p: Tensor) -> Tensor:
    return gumbel_max(p * torch.tensor([1.1, *[1] * (p.shape[1] - 1)]))


def shuffled(n: int) -> list[int]:
    random.shuffle(order := list(range(n)))
    return order


def swapped_with_any_position(n: int) -> list[int]:
    order = list(range(n))
    for here, there in enumerate(np.random.randint(n, size=n).tolist()):
        order[here], order[there] = order[there], order[here]
    return order


def masked_in_a_loop(tokens: Tensor) -> Tensor:
    return torch.tensor([[0 if random.random() < 0.15 else token for token in row] for row in tokens.tolist()])


def masked(tokens: Tensor, rate: float = 0.15) -> Tensor:
    return tokens.masked_fill(torch.rand(tokens.shape) < rate, 0)


def chosen(n: int, *, replace: bool = False) -> Any:
    return np.random.choice(n, 8, replace=replace)


def probabilities() -> Tensor:
    return torch.randn(50, 10).softmax(1)


def tokens() -> Tensor:
    return torch.randint(1, 1000, (8, 24))


REWRITES = {
    "Gumbel-max": Rewrite(multinomial, gumbel_max, probabilities, True),
    "argsort shuffle": Rewrite(shuffled, lambda n: np.random.rand(n).argsort(), lambda: 52, True),
    "vectorised masking": Rewrite(masked_in_a_loop, masked, tokens, True),
    "swap with any position": Rewrite(shuffled, swapped_with_any_position, lambda: 52, False),
    "one class of ten 10% too likely": Rewrite(multinomial, favouring_one_class, probabilities, False),
    "10% too much masking": Rewrite(masked_in_a_loop, partial(masked, rate=0.165), tokens, False),
    "8 of 1,000 with replacement": Rewrite(chosen, partial(chosen, replace=True), lambda: 1000, False),
}


def alarms(name: str, seed: int, **options: Any) -> bool:
    """For a right rewrite, anything but a pass. For a wrong one, only `different`."""
    reference, candidate, make_input, is_right = REWRITES[name]
    torch.manual_seed(seed)
    result = check_distribution(reference, candidate, (make_input(),), seed=seed, time_s=0, **options)
    return not result if is_right else result.verdict == "different"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    n_seeds, passed = parser.parse_args().seeds, True
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for name, rewrite in REWRITES.items():
            n_alarms = sum(pool.map(partial(alarms, name), range(n_seeds)))
            print(f"{'Right' if rewrite.is_right else 'Wrong'}, {name}: {n_alarms} alarms in {n_seeds}", flush=True)
            passed &= n_alarms <= FALSE_ALARM_RATE * n_seeds if rewrite.is_right else n_alarms >= POWER * n_seeds
    sys.exit(not passed)


if __name__ == "__main__":
    main()
