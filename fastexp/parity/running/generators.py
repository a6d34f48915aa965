"""The global random generators of torch, NumPy and Python, as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_state() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    return {"torch": torch.get_rng_state(), "cuda": cuda, "numpy": np.random.get_state(), "python": random.getstate()}


def set_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if isinstance(state["cuda"], list):
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    elif state["cuda"] is not None and torch.cuda.is_available():  # A file may hold the current device's alone.
        torch.cuda.set_rng_state(state["cuda"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def position(state: dict[str, Any]) -> int:
    """A hash of the state. Two calls that start from one state end at the same if they drew as many numbers."""
    tensors = (tensor.numpy().tobytes() for tensor in [state["torch"], *(state["cuda"] or [])])
    return hash((*tensors, state["numpy"][1].tobytes(), state["numpy"][2], state["python"]))


@contextmanager
def forked() -> Iterator[dict[str, Any]]:
    """Whatever the block draws, the generators end as they began."""
    state = get_state()
    try:
        yield state
    finally:
        set_state(state)
