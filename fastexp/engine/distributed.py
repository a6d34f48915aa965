"""What several ranks exchange in order to take the step that one would. With one rank, nothing is sent."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastexp.kernels.sparse import is_table_gradient, merged
from fastexp.support.errors import RankLost
from fastexp.support.machine import Member
from fastexp.support.trees import map_leaves

T = TypeVar("T")
PREPARING_TIMEOUT, TRAINING_TIMEOUT = timedelta(days=7), timedelta(hours=1)
"""For a rank that lives but does not answer. A dead one is noticed at once, by its closed connections."""
BUCKET_ELEMENTS = 1 << 23
DENSE = -1


class Ranks:
    def __init__(self, member: Member) -> None:
        self.rank, self.count = member.rank, member.n_ranks
        self.is_first = member.rank == 0
        self._for_objects: Any = None
        self._for_tensors: Any = None
        if self.count > 1 and not dist.is_initialized():
            if member.rendezvous.startswith("file:") and sys.platform == "linux":  # All are on this machine.
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", member.rendezvous, PREPARING_TIMEOUT, self.count, self.rank)

    def start_training(self, device: torch.device) -> None:
        if self.count > 1:
            with _noticing_loss():
                self._for_objects = self._for_tensors = dist.new_group(timeout=TRAINING_TIMEOUT, backend="gloo")
                if device.type == "cuda":
                    self._for_tensors = dist.new_group(timeout=TRAINING_TIMEOUT, backend="nccl")

    def wait(self) -> None:
        self.gather(None)

    def leave(self) -> None:
        if self.count > 1:
            self.wait()
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            with _noticing_loss():
                dist.all_gather_object(values, value, self._for_objects)
        return values

    def from_first(self, value: Any) -> Any:
        return self.gather(value if self.is_first else None)[0]

    def totals(self, own: Mapping[Any, Any]) -> dict[Any, Any]:
        """Each key's numbers, summed over the ranks."""
        totals: Counter[Any] = Counter()
        for values in self.gather(own):
            totals.update(values)
        return dict(totals)

    def gather_rows(self, rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Every rank's rows, of which rank k has sizes[k]."""
        padded = rows.new_zeros((self.count + 1, max(*sizes, 1), *rows.shape[1:]))
        padded[-1, : len(rows)] = rows
        with _noticing_loss():
            dist.all_gather(list(padded[:-1]), padded[-1], self._for_tensors)
        return [part[:size] for part, size in zip(padded, sizes, strict=False)]

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """In place, and in an order that never changes, so that a resumed run rounds as an unbroken one does."""
        for flat in _flattened(tensors if self.count > 1 else ()):
            with _noticing_loss():
                dist.all_reduce(flat, group=self._for_tensors)

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for flat in _flattened(tensors if self.count > 1 else ()):
            with _noticing_loss():
                dist.broadcast(flat, 0, self._for_tensors)


def _flattened(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors in flat buckets, and copy each bucket back once the caller has changed it."""
    buckets: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)
    n_elements = 0
    for tensor in tensors:
        n_elements += tensor.numel()
        buckets[tensor.dtype, n_elements // BUCKET_ELEMENTS].append(tensor.detach())
    for bucket in buckets.values():
        yield (flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(values.view(tensor.shape))


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error).lower() for words in ("by peer", "connection closed", "broken pipe")):
            raise RankLost from error
        raise


def sum_gradients(parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """Sparse gradients are all-gathered as indices and values. A parameter that no rank has used gets no gradient."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = merged(parameter.grad) if is_table_gradient(parameter.grad) else parameter.grad.to_dense()
    own = [None if p.grad is None else p.grad._nnz() if p.grad.is_sparse else DENSE for p in parameters]
    dense = []
    for parameter, *kinds in zip(parameters, *ranks.gather(own), strict=True):
        if DENSE in kinds:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            dense.append(parameter.grad)
        elif any(kind is not None for kind in kinds):
            parameter.grad = _joined_rows(parameter, [kind or 0 for kind in kinds], ranks)
    ranks.add_up(dense)


def _joined_rows(table: Tensor, sizes: list[int], ranks: Ranks) -> Tensor:
    nothing = table.new_empty(0, dtype=torch.int64), table.detach()[:0]
    own = nothing if table.grad is None else (table.grad._indices()[0], table.grad._values())
    rows, values = (torch.cat(ranks.gather_rows(part, sizes)) for part in own)
    return torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False)


@contextmanager
def joining_rows(loss: nn.Module, sizes: list[int], ranks: Ranks) -> Iterator[None]:
    """In the block, the loss gets all ranks' rows. So each computes the whole loss, and its own rows' gradient."""
    depth = 0  # A check calls the loss from within, on rows that are joined already.

    def join(rows: Tensor) -> Tensor:
        if not rows.ndim or len(rows) != sizes[ranks.rank]:
            return rows
        parts = ranks.gather_rows(rows.detach(), sizes)
        parts[ranks.rank] = own = rows.view_as(rows)
        if own.requires_grad:  # The task weights the loss by its fraction of the rows, which suits its value only.
            own.register_hook(lambda gradient: gradient * (sum(sizes) / len(rows)))
        return torch.cat(parts)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        return map_leaves(Tensor, join, (args, kwargs)) if depth == 1 else None

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    with (
        loss.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
        loss.register_forward_hook(leave, always_call=True),
    ):
        yield
