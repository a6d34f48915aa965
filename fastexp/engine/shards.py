"""Tensors of which each rank holds some blocks, as FSDP2 and TorchRec leave them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexp.support.errors import InputError

PIECE_BYTES = 1 << 23
"""Whatever is saved, loaded or sent goes in pieces of this size, so that no table is ever copied whole."""


class Block(NamedTuple):
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def place(self) -> tuple[slice, ...]:
        """The index of the block in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))

    def rows(self, start: int, stop: int) -> "Block":
        """Return its part of those rows of the whole tensor, which may be empty."""
        first = self.offsets[0]
        own = self.values[max(start - first, 0) : max(stop - first, 0)]
        return Block((max(start, first), *self.offsets[1:]), own)


class Shards:
    """A tensor's whole shape, and views of this rank's blocks. A plain tensor is one block."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, blocks: list[Block]) -> None:
        self.shape, self.dtype = torch.Size(shape), dtype
        self.blocks = [block for block in blocks if block.values.numel()]

    @classmethod
    def of(cls, tensor: Any) -> "Shards":
        if isinstance(tensor, Shards):
            return tensor
        shape, offsets = tensor.size(), (0,) * len(tensor.size())
        if hasattr(tensor, "local_shards"):
            blocks = [Block(tuple(x.metadata.shard_offsets), x.tensor.detach()) for x in tensor.local_shards()]
            return cls(shape, tensor.dtype, blocks)
        if is_sharded(tensor):
            if len(tensor.placements) > 1 or not tensor.placements[0].is_shard(0):
                raise InputError(f"trainer.shard needs tensors that are split by rows, but one is {tensor.placements}.")
            mesh = tensor.device_mesh
            offsets = (mesh.get_local_rank() * math.ceil(shape[0] / mesh.size()), *offsets[1:])
            return cls(shape, tensor.dtype, [Block(offsets, tensor.detach().to_local())])
        return cls(shape, tensor.dtype, [Block(offsets, tensor.detach())])

    def row_ranges(self) -> Iterator[tuple[int, int]]:
        """Cut the whole tensor's rows into pieces."""
        n_rows = max(PIECE_BYTES // max(self.shape[1:].numel() * self.dtype.itemsize, 1), 1)
        return ((start, min(start + n_rows, self.shape[0])) for start in range(0, self.shape[0], n_rows))

    def own_rows(self, start: int, stop: int) -> list[Block]:
        return [piece for piece in (block.rows(start, stop) for block in self.blocks) if len(piece.values)]

    def take(self, values: Tensor, first_row: int = 0) -> None:
        """Copy this rank's part from consecutive rows of the whole tensor."""
        for piece in self.own_rows(first_row, first_row + len(values)):
            piece.values.copy_(values[_shifted(piece, first_row)])

    def among_zeros(self, start: int, stop: int) -> Tensor:
        """Return those rows of the whole tensor on the host, with zeros where other ranks have the values."""
        rows = torch.zeros((stop - start, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for piece in self.own_rows(start, stop):
            rows[_shifted(piece, start)] = piece.values
        return rows


def _shifted(block: Block, first_row: int) -> tuple[slice, ...]:
    return block._replace(offsets=(block.offsets[0] - first_row, *block.offsets[1:])).place


def is_sharded(value: object) -> bool:
    """Tell by its methods, since importing DTensor and ShardedTensor would cost every run a second."""
    if isinstance(value, Tensor):
        return hasattr(value, "to_local") or hasattr(value, "local_shards")
    return isinstance(value, Shards)
