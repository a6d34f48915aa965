"""Choosing the target tokens to reveal to the decoder in training. The randomness depends only on each row's seed."""

import torch
from torch import Tensor

# SplitMix64's constants, as signed numbers.
STRIDE, *MULTIPLIERS = (value - (1 << 64) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
DRAW_BITS = 31


def n_masked(seeds: Tensor, lengths: Tensor) -> Tensor:
    """Return how many tokens CMLM masks (Ghazvininejad et al., 2019): uniform from 1 to the sentence's length."""
    return 1 + _draws(seeds, 1)[:, 0] % lengths


def shown_at_random(seeds: Tensor, candidates: Tensor, n_shown: Tensor) -> Tensor:
    """Return a (B, M) mask that selects `n_shown` of each row's `candidates` at random."""
    draws = _draws(seeds, 1 + candidates.shape[1])[:, 1:]
    return draws.where(candidates, 1 << DRAW_BITS).argsort(stable=True).argsort() < n_shown[:, None]


def glance(seeds: Tensor, predicted: Tensor, wanted: Tensor, ratio: float) -> Tensor:
    """Reveal `ratio` times as many tokens as were mispredicted (GLAT, Qian et al., 2021). `wanted` < 0 is padding."""
    n_wrong = ((predicted != wanted) & (wanted >= 0)).sum(1)
    return shown_at_random(seeds, wanted >= 0, (n_wrong * ratio + 1e-4).long())


def _draws(seeds: Tensor, count: int) -> Tensor:
    """Return (B, count) random integers. A torch generator's would depend on the batch's shape and on the device."""
    values = seeds[:, None] + STRIDE * torch.arange(1, count + 1, device=seeds.device)
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        values = (values ^ _top_bits(values, 64 - shift)) * multiplier
    return _top_bits(values, DRAW_BITS)


def _top_bits(values: Tensor, n_bits: int) -> Tensor:
    return (values >> (64 - n_bits)) & ((1 << n_bits) - 1)
