"""One parameter as blocks of A's parameters: reading it, pinning it, and passing its first values on.

A block is all of a parameter, this rank's shard of it, or the part that A holds under another name.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .fingerprints import Fingerprint, added, chunks, in_float64, noise, of_block
from .settings import EDGE, Piece

PIN_SHARE, PIN_FLOOR, PINNED_GRADIENT = 0.35, 0.007, 0.03
"""Half-widths of uniform noise. Its rms is 0.2 of each weight, and at least 0.004."""


class Refusal(Exception):
    """A script does something that cannot be followed."""


@dataclass
class Weight:
    name: str
    tensor: Tensor
    pieces: list[Piece]
    copy: Tensor | None = None
    """The model's own parameter, if `tensor` is the optimizer's master copy of it."""
    first: Tensor | None = None
    """Its first values in bfloat16, which is small, and the same whichever dtype the script keeps them in."""
    base: dict[str, Fingerprint] = field(default_factory=dict)
    """Its update is measured from these."""
    version: int = 0
    is_trained: bool = False
    has_optimizer: bool = False
    has_moved: bool = False

    @property
    def replica(self) -> int | None:
        """Which copy of a sharded whole this rank helps to hold. None if it holds all."""
        tensor: Any = self.tensor
        if not is_sharded(tensor):
            return None
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), tensor.device_mesh.shape, strict=True)
        number = 0
        for placement, index, size in places:
            number = number * size + index if placement.is_replicate() else number
        return number

    def blocks(self, tensor: Any) -> Iterator[tuple[str, Tensor, int, int]]:
        """Views of the weight, or of a tensor like it: A's name for each, and its first row and column there."""
        own: Any = self.tensor
        shape, offset = (*own.shape, 1, 1), [0, 0]
        if is_sharded(own):
            from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

            offset = [*locate(own.shape, own.device_mesh, own.placements)[1], 0, 0]
            if is_sharded(tensor):
                tensor = tensor.redistribute(placements=own.placements).to_local()
            if tensor.shape[2:] != own.shape[2:]:
                raise Refusal(f"its parameter {self.name} is sharded beyond its second axis")
        local = tensor.data.to_dense()
        local = local.reshape(-1, 1) if local.ndim < 2 else local
        for piece in map(Piece._make, self.pieces):
            view, corner = local, []
            for axis in (0, 1):
                low = max(piece.start[axis], offset[axis])
                high = min(piece.start[axis] + piece.size[axis], offset[axis] + local.shape[axis])
                view = view.narrow(axis, min(low - offset[axis], view.shape[axis]), max(high - low, 0))
                corner.append(low - piece.start[axis])
            row, column = reversed(corner) if piece.transposed else corner
            column = (piece.start_in_a[1] + column) * math.prod(shape[2:])
            if view.numel():
                yield piece.name, view.T if piece.transposed else view, piece.start_in_a[0] + row, column

    def fingerprints(self, tensor: Tensor | None = None, scale: float = 1.0) -> dict[str, Fingerprint]:
        found: dict[str, Fingerprint] = {}
        for name, block, row, column in self.blocks(self.tensor if tensor is None else tensor):
            squares, count, *projections = of_block(block, row, column)
            found[name] = added(found.get(name), [squares / scale**2, count, *(x / scale for x in projections)])
        return found

    def outlines(self) -> Iterator[dict[str, Any]]:
        """For pairing and judging first values: the sums of each block, and its part of the first row and column."""
        for name, block, row, column in self.blocks(self.tensor):
            first_column = (
                block.as_strided(block.shape[:1], block.stride()[:1])[: max(EDGE - row, 0)] if not column else block[:0]
            )
            first_row = block[0].flatten()[: max(EDGE - column, 0)] if not row else block[:0]
            yield {
                "name": name,
                "shape": next(piece[1] for piece in self.pieces if piece[0] == name),
                "fingerprint": of_block(block, row, column),
                "sum": sum(in_float64(chunk).sum().item() for _, chunk in chunks(block)),
                "edges": [[row, _listed(first_column)], [column, _listed(first_row)]],
            }

    def keep_first(self) -> None:
        if self.first is None:
            local = self.tensor.to_local() if is_sharded(self.tensor) else self.tensor  # type: ignore[attr-defined]
            dtype = local.dtype if local.is_complex() else torch.bfloat16
            self.first = torch.empty_like(local, dtype=dtype).copy_(local)  # `to` would count as the script's cast.

    def pin(self, step: int) -> None:
        """Set it to its first values, plus noise that follows from A's name for it and the step."""
        for (block, change), (_, first, *_) in zip(
            self._noises(self.tensor, step), self._chunks(self.first), strict=True
        ):
            first = first.to(block.device, torch.promote_types(first.dtype, torch.float32))
            block.copy_(first.abs().mul_(PIN_SHARE).clamp_(min=PIN_FLOOR).mul_(change) + first)

    def pin_gradient(self, step: int) -> None:
        """Both sides' optimizers then get the same, so that a fault in an update stands out from rounding."""
        old = self.tensor.grad
        assert old is not None
        is_odd = old.is_sparse or getattr(old, "placements", None) != getattr(self.tensor, "placements", None)
        gradient = torch.empty_like(self.tensor) if is_odd else old
        for block, change in self._noises(gradient, -step):
            block.copy_(change.mul_(PINNED_GRADIENT))
        if is_odd:
            self.tensor.grad = gradient.to_sparse(old.sparse_dim()) if old.is_sparse else gradient

    def shake(self, size: float, step: int) -> None:
        for block, change in self._noises(self.tensor, f"shake {step}"):
            block.addcmul_(block, change.to(block.dtype), value=size)

    def load(self, saved: dict[str, list[tuple[Tensor, int, int]]]) -> None:
        """Take the values of blocks that A saved, wherever they overlap its own."""
        for name, block, row, column in self.blocks(self.tensor):
            own = block.reshape(len(block), -1).clone()
            for theirs, their_row, their_column in saved.get(name, ()):
                top, left = max(row, their_row), max(column, their_column)
                target, source = own[top - row :, left - column :], theirs[top - their_row :, left - their_column :]
                n_rows, n_columns = map(min, target.shape, source.shape)
                target[:n_rows, :n_columns] = source[:n_rows, :n_columns]
            block.copy_(own.view(block.shape))

    def _chunks(self, tensor: Tensor | None) -> Iterator[tuple[str, Tensor, int, int]]:
        for name, block, row, column in self.blocks(tensor):
            yield from ((name, chunk, row + start, column) for start, chunk in chunks(block))

    def _noises(self, tensor: Tensor, salt: object) -> Iterator[tuple[Tensor, Tensor]]:
        for name, chunk, row, column in self._chunks(tensor):
            yield chunk, noise(zlib.crc32(f"{name} {salt}".encode()) >> 2, chunk, row, column)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _listed(edge: Tensor) -> list[float]:
    return [float(f"{x:.6g}") for x in in_float64(edge).flatten().tolist()]
