"""Fingerprints: a few numbers that stand for a tensor, or for what goes into a model and comes out of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .settings import N_PROJECTIONS

# A few numbers that stand for a tensor: its sum of squares, a count, and seeded random projections.
# A tensor is taken as a matrix W, and each projection is u·Wv. So fingerprints add up over blocks and shards, and the
# distance between two of them estimates that between their tensors.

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


# Fingerprints of what goes into a model, and of what comes out of it and its layers.

Key = tuple[str, str, str, str]
"""The kind of tensor, its name, what tells it from others of that name, and the phase."""
Fingerprints = dict[Key, Fingerprint]
LOSS_NODES = 12
"""How far back from the loss its targets are looked for."""
MOST_SCORES = 1 << 16


@dataclass
class ModelCall:
    """One call of an outermost module. It counts as training if a backward pass reaches it, and else as evaluation."""

    name: str
    layers: dict[int, str]
    is_training: bool = False
    has_drawn: bool = False
    _found: Fingerprints = field(default_factory=dict)

    def add(self, kind: str, name: str, label: str, tensor: Tensor) -> None:
        key = kind, name, f"{label} {list(tensor.shape[1:]) if tensor.ndim else 'scalar'}", ""
        self._found[key] = added(self._found.get(key), of_rows(torch.atleast_1d(tensor)))

    def add_outputs(self, output: Any) -> None:
        for label, tensor in tensors_in(output):
            self.add("output", self.name, label, tensor)
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(self._reach)
            # The forms in which logits equal log-probabilities and probabilities. A rewrite may return either.
            for _, chunk in chunks(tensor) if tensor.ndim and tensor.is_floating_point() else ():
                x = in_float64(chunk)
                if x.ndim > 1 and x.shape[-1] > 1:
                    self.add("centred", self.name, label, x - x.mean(-1, keepdim=True))
                if x[0].numel() <= MOST_SCORES:
                    self.add("sigmoid", self.name, label, x.sigmoid())

    def add_to(self, totals: Fingerprints) -> None:
        phase = "training" if self.is_training else "evaluation"
        for key, found in self._found.items():
            totals[*key[:3], phase] = added(totals.get((*key[:3], phase)), found)

    def _reach(self, _: object) -> None:
        self.is_training = True


def tensors_in(value: Any, label: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its place, such as "[0]" or ".logits"."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor or hasattr(value, "trigger_wait")  # The latter is a collective's result.
        is_dense = is_plain and value.layout == torch.strided and not value.is_nested
        if is_dense and value.numel() and not (value.is_meta or value.is_quantized):
            yield label, value
    elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from tensors_in(item, f"{label}.{key}")
    elif isinstance(value, tuple | list):
        for k, item in enumerate(value):
            yield from tensors_in(item, f"{label}[{k}]")


def targets_of(loss: Tensor) -> list[Tensor]:
    """Return the targets of torch's own losses, each as one row. A model's inputs need not show the labels."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        if len(nodes) < LOSS_NODES:
            nodes += [parent for parent, _ in node.next_functions if parent]
    # A tensor that is saved through a hook, as by checkpointing, would be recomputed.
    saved = (node for node in nodes if getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", 0) is None)
    return [target.reshape(1, -1) for _, target in tensors_in([node._saved_target for node in saved])]
