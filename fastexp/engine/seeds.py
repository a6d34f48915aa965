"""All randomness follows from the seed and a position in the run, so nothing depends on what ran before."""

import random
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray


class Stream(IntEnum):
    """Saved runs repeat only while these numbers stay."""

    LOSS_WEIGHTS = 0
    MODEL_WEIGHTS = 1
    SAMPLER = 2
    ROWS = 3
    STEP = 4
    EVALUATION = 5


def row_seeds(seed: int, stream: Stream, position: int, n_rows: int) -> NDArray[np.uint64]:
    """One seed for each row of a global batch. The first k do not depend on `n_rows`."""
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream, position))).random_raw(n_rows)


def seed_generators(seed: int, stream: Stream, *position: int) -> None:
    """Seed the global generators, for dropout and for users' parts that have no seed of their own."""
    value = int(np.random.SeedSequence(seed, spawn_key=(stream, *position)).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
    np.random.seed(value)
    random.seed(value)
