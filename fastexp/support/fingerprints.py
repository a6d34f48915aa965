"""A few numbers that stand for a tensor: its sum of squares, a count, and seeded random projections.

A tensor is taken as a matrix W, and each projection is u·Wv. So fingerprints add up over blocks and shards, and the
distance between two of them estimates that between their tensors.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

N_PROJECTIONS = 8
Fingerprint = list[float]
CHUNK, MOST_ROWS = 1 << 19, 1 << 14
"""Temporary tensors hold about so many elements and rows."""
MASKED = 1e8
"""Larger activations are masks, which would drown all else."""


@lru_cache(maxsize=256)
def uniform(seed: int, start: int, n: int, width: int, device: torch.device) -> Tensor:
    """Return (n, width) numbers with mean 0 and variance 1."""
    # They depend on their position alone, on any device and torch.
    x = torch.arange(start * width, (start + n) * width, device="cpu") + (seed << 31)
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F):
        x = (x ^ (x >> 29)) * factor
    return (x.to(torch.float64) * (math.sqrt(3) / 2**63)).view(n, width).to(device)


def chunks(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield views of some rows at a time, each with the index of its first."""
    n_rows = min(max(CHUNK * len(tensor) // max(tensor.numel(), 1), 1), MOST_ROWS)
    return ((start, tensor[start : start + n_rows]) for start in range(0, len(tensor), n_rows))


def of_block(block: Tensor, row: int, column: int) -> Fingerprint:
    """Return the fingerprint of a block of a matrix, which starts at that row and column."""
    squares, projections = 0.0, [0.0] * N_PROJECTIONS
    for start, chunk in chunks(block):
        x = in_float64(chunk).reshape(len(chunk), -1)
        v = uniform(1, column, x.shape[1], N_PROJECTIONS, x.device)
        u = uniform(0, row + start, len(x), N_PROJECTIONS, x.device)
        squares += x.ravel().dot(x.ravel()).item()
        projections = added(projections, (x @ v).mul_(u).sum(0).tolist())
    return [squares, block.numel(), *projections]


def of_rows(tensor: Tensor) -> Fingerprint:
    """Return the fingerprint of a batch, in any order of its rows and however they are split between calls."""
    # It counts the rows.
    total = [0.0] * (2 + N_PROJECTIONS)
    for _, chunk in chunks(tensor):
        x = in_float64(chunk).reshape(len(chunk), -1, chunk.shape[-1] if chunk.ndim > 1 else 1)
        squares = x.ravel().dot(x.ravel()).item()
        if not squares < MASKED**2 and tensor.is_floating_point():
            x = x.where(x.abs() < MASKED, 0)
            squares = x.ravel().dot(x.ravel()).item()
        u, v = (uniform(axis, 0, x.shape[axis], N_PROJECTIONS, x.device) for axis in (1, 2))
        rows = (x @ v).mul_(u).sum(1)
        # Rows are mixed by a function that is not linear, since after a batch norm their plain sum is a constant.
        mixed = rows * rows.roll(1, 1).abs() / rows.square().mean(1, keepdim=True).sqrt().clamp_min(1e-300)
        total = added(total, [squares, len(x), *mixed.sum(0).tolist()])
    return total


def noise(seed: int, like: Tensor, row: int, column: int) -> Tensor:
    """Uniform in [-1, 1), by position in the matrix. Only exactly rounded operations make it, so all sides agree."""
    host = torch.device("cpu")
    u = uniform.__wrapped__(2 * seed, row, len(like), 1, host).add(9).float().to(like.device)
    v = uniform.__wrapped__(2 * seed + 1, column, like[0].numel(), 1, host).add(90).float().to(like.device)
    return (u * v.T).frac_().mul_(2).sub_(1).view(like.shape)


def in_float64(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = tensor.real + math.sqrt(2) * tensor.imag
    return (tensor.cpu() if tensor.is_mps else tensor).to(torch.float64, memory_format=torch.contiguous_format)


def added(a: list[float] | None, b: list[float]) -> list[float]:
    return b if a is None else [x + y for x, y in zip(a, b, strict=True)]
