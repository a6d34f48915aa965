"""Large tensors that are cheap to write for the first time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Allocate a contiguous tensor. On the CPU, use NumPy, which asks Linux for huge pages and so saves page faults."""
    if not like.is_cpu or 0 in shape:
        return like.new_empty(shape)
    memory = np.empty(math.prod(shape) * like.element_size(), np.uint8)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)  # Checks refuse `view(dtype)` in float64.
