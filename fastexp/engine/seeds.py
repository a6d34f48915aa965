"""All randomness follows from the seed and a position in the run, so nothing depends on what ran before."""

import hashlib
import random
import struct
from enum import IntEnum

import numpy as np
import torch
import xxhash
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
    digest = hashlib.shake_128(_key(seed, stream, position)).digest(8 * n_rows)
    return np.frombuffer(digest, "<u8").astype(np.uint64)


def seed_generators(seed: int, stream: Stream, *position: int) -> None:
    """Seed the global generators, for dropout and for users' parts that have no seed of their own."""
    if position:
        value = xxhash.xxh32_intdigest(_key(seed, stream, *position))
    else:
        value = int(np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def _key(*numbers: int) -> bytes:
    """To hash at each step, for which a SeedSequence is too slow."""
    return struct.pack(f"<{len(numbers)}Q", *numbers)
