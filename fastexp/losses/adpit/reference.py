"""ADPIT by trying each of the thirteen ways to fill three tracks."""

from itertools import product

import torch
from torch import Tensor

SLOTS_BY_SOURCES = {1: (0,), 2: (1, 2), 3: (3, 4, 5)}


def adpit(tracks: Tensor, slots: Tensor) -> Tensor:
    """Return the loss of (frames, 3, axes, C) outputs and (frames, 6, 1 + axes, C) targets."""
    active, vectors = slots[:, :, 0], slots[:, :, :1] * slots[:, :, 1:]
    n_sources = torch.where(active[:, 1] != 0, 2, torch.where(active[:, 3] != 0, 3, 1))
    costs = [
        (tracks - vectors[:, taken]).square().mean((1, 2)).where(n_sources == n, torch.inf)
        for n, group in SLOTS_BY_SOURCES.items()
        for taken in product(group, repeat=3)
        if len(set(taken)) == n
    ]
    return torch.stack(costs).min(0).values.mean()
