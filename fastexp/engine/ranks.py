"""What the ranks of a job exchange, on torch.distributed. With one rank, nothing is sent."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastexp.engine.processes import Member, RankLost

T = TypeVar("T")
PREPARING_TIMEOUT, TRAINING_TIMEOUT = timedelta(days=7), timedelta(hours=1)
"""For a rank that lives but does not answer. A dead one is noticed at once, by its closed connections."""
BUCKET_ELEMENTS = 1 << 23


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

    def leave(self) -> None:
        if self.count > 1:
            self.gather(None)
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's, in their order."""
        values = [value] * self.count
        if self.count > 1:
            with _noticing_loss():
                dist.all_gather_object(values, value, self._for_objects)
        return values

    def from_first(self, value: Any) -> Any:
        return self.gather(value if self.is_first else None)[0]

    def gather_rows(self, rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Every rank's, of which rank k has sizes[k]."""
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
    """Buckets of the tensors, which get back whatever the caller has left in those."""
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
