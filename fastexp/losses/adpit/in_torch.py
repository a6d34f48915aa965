"""ADPIT on any device. The best assignment is found from nine distances."""

from functools import cache

import torch
from torch import Tensor

MAPS = (
    *((0, 0, 0),),
    *((0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1), (1, 1, 0)),
    *((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)),
)
"""Which source each track takes: with one source, with two, and with three. Ties go to the first."""


def best_targets(tracks: Tensor, slots: Tensor) -> Tensor:
    maps = _maps(tracks.device)
    vectors = slots[:, :, :1] * slots[:, :, 1:]
    last_source = torch.where(slots[:, 1, 0] != 0, 1, 2 * (slots[:, 3, 0] != 0))
    last = last_source[:, None, None]
    sources = torch.where(last == 0, vectors[:, :3], torch.where(last == 1, vectors[:, 1:4], vectors[:, 3:]))
    distances = (tracks[:, :, None] - sources[:, None]).square().sum(3)  # (frames, track, source, C)
    costs = distances[:, torch.arange(3, device=maps.device), maps].sum(2)
    best = costs.masked_fill(maps.amax(1)[:, None] != last_source[:, None], torch.inf).argmin(1)
    return sources.gather(1, maps[best].mT[:, :, None].expand_as(tracks))


@cache
def _maps(device: torch.device) -> Tensor:
    """MAPS on `device`. Cached, since a copy to a GPU blocks the host."""
    return torch.tensor(MAPS, device=device)
