"""Which positions of the decoder's input show their token in training. The draws follow from each row's seed alone."""

import torch
from torch import Tensor

# SplitMix64's constants, as signed numbers.
STRIDE, *MULTIPLIERS = (value - (1 << 64) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
DRAW_BITS = 31


def n_masked(seeds: Tensor, lengths: Tensor) -> Tensor:
    """CMLM's number (Ghazvininejad et al., 2019): any from 1 to the sentence's length, with equal chances."""
    return 1 + _draws(seeds, 1)[:, 0] % lengths


def shown_at_random(seeds: Tensor, candidates: Tensor, n_shown: Tensor) -> Tensor:
    """(B, M) booleans, of which `n_shown` in each row are true, all among the `candidates`."""
    draws = _draws(seeds, 1 + candidates.shape[1])[:, 1:]
    return draws.where(candidates, 1 << DRAW_BITS).argsort(stable=True).argsort() < n_shown[:, None]


def glance(seeds: Tensor, predicted: Tensor, wanted: Tensor, ratio: float) -> Tensor:
    """GLAT's (Qian et al., 2021): the more of `wanted` a masked pass gets wrong, the more is shown. Padding is < 0."""
    n_wrong = ((predicted != wanted) & (wanted >= 0)).sum(1)
    return shown_at_random(seeds, wanted >= 0, (n_wrong * ratio + 1e-4).long())


def _draws(seeds: Tensor, count: int) -> Tensor:
    """(B, count) integers. A generator's would depend on the batch's shape and on the device."""
    values = seeds[:, None] + STRIDE * torch.arange(1, count + 1, device=seeds.device)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        values = (values ^ _top_bits(values, 64 - shift)) * multiplier
    return _top_bits(values, DRAW_BITS)


def _top_bits(values: Tensor, n_bits: int) -> Tensor:
    return (values >> (64 - n_bits)) & ((1 << n_bits) - 1)
