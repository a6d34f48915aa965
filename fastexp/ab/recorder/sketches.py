"""A few numbers for each row of what goes into a model and comes out, since the tensors themselves can be huge."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from .messages import SketchKey

WIDTH, MAX_ROWS, MAX_TENSORS = 31, 1 << 16, 8
LOSS_NODES = 12
"""How far back from the loss its targets are looked for."""


class Sketches:
    def __init__(self) -> None:
        self._rows = defaultdict[SketchKey, list[Tensor]](list)
        self._n_rows = defaultdict[SketchKey, int](int)

    def add(self, phase: str, role: str, module: str, tensors: list[Tensor]) -> None:
        for number, tensor in enumerate(tensors[:MAX_TENSORS]):
            key = phase, role, module, number, tuple(tensor.shape[1:])
            if len(rows := tensor[: MAX_ROWS - self._n_rows[key]]):
                self._rows[key].append(_folded(rows.detach().reshape(len(rows), -1)))
                self._n_rows[key] += len(rows)

    def joined(self) -> dict[SketchKey, Tensor]:
        return {key: torch.cat(parts) for key, parts in self._rows.items()}


def _folded(rows: Tensor) -> Tensor:
    """The sums of every 31st element. Each element counts, and so does its position."""
    dtype = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else torch.int64
    n_folds, n_left = divmod(rows.shape[1], WIDTH)
    sums = rows[:, : n_folds * WIDTH].reshape(len(rows), n_folds, WIDTH).sum(1, dtype=dtype)
    sums[:, :n_left] += rows[:, n_folds * WIDTH :]
    return sums.cpu().double().nan_to_num(0, 0, 0)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those that have rows. Keyword arguments are in the order of their names, which a rewrite need not keep."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if (
            is_plain
            and value.ndim
            and value.numel()
            and not (value.is_complex() or value.is_meta or value.is_quantized)
        ):
            yield value
    elif isinstance(value, Mapping):
        yield from tensors_in([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif is_dataclass(value) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value))


def targets_of(loss: Tensor) -> list[Tensor]:
    """The targets of torch's own losses, each as one row. A model's inputs need not show the labels."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        if len(nodes) < LOSS_NODES:
            nodes += [parent for parent, _ in node.next_functions if parent]
    # A tensor that is saved through a hook, as by checkpointing, would be recomputed.
    saved = (node for node in nodes if getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", 0) is None)
    return [target.reshape(1, -1) for target in tensors_in([node._saved_target for node in saved])]


def random_state() -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return zlib.crc32(bytes(torch.cat(states).tolist()))
