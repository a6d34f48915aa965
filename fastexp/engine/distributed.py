"""What several ranks exchange in order to take the step that one would. With one rank, nothing is sent."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.rendezvous import rendezvous

from fastexp.support.errors import RankLost
from fastexp.support.machine import Member
from fastexp.support.trees import map_leaves

T = TypeVar("T")
GatherNumbers = Callable[[Sequence[float]], list[list[float]]]
PREPARING_TIMEOUT, TRAINING_TIMEOUT = timedelta(days=7), timedelta(hours=1)
"""For a rank that lives but does not answer. A dead one is noticed at once, by its closed connections."""
BUCKET_ELEMENTS = 1 << 23


class Ranks:
    def __init__(self, member: Member) -> None:
        self.rank, self.count = member.rank, member.n_ranks
        self.is_first = member.rank == 0
        self._host_group: Any = None
        self.tensor_group: Any = None
        self._keys: dict[Any, None] = {}
        if self.count > 1 and not dist.is_initialized():
            if member.rendezvous.startswith("file:") and sys.platform == "linux":  # All are on this machine.
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store, *_ = next(rendezvous(member.rendezvous, self.rank, self.count, timeout=PREPARING_TIMEOUT))
            store.set_timeout(PREPARING_TIMEOUT)
            store = dist.PrefixStore(f"attempt {_attempt(store, self.count)}", store)  # type: ignore[attr-defined]
            dist.init_process_group("gloo", None, PREPARING_TIMEOUT, self.count, self.rank, store)

    def start_training(self, device: torch.device) -> None:
        if self.count > 1:
            with noticing_loss():
                self._host_group = self.tensor_group = dist.new_group(timeout=TRAINING_TIMEOUT, backend="gloo")
                if device.type == "cuda":
                    self.tensor_group = dist.new_group(timeout=TRAINING_TIMEOUT, backend="nccl")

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
            with noticing_loss():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def from_first(self, value: Any) -> Any:
        return self.gather(value if self.is_first else None)[0]

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, of which all have equally many. Nothing is pickled."""
        table = torch.tensor([numbers] * (self.count + 1), dtype=torch.float64)
        with noticing_loss():
            dist.all_gather(list(table[:-1]), table[-1], self._host_group)
        return table[:-1].tolist()

    def totals(self, own: Mapping[Any, float], gather: GatherNumbers | None = None) -> dict[Any, float]:
        """Each key's numbers as float32, summed in the order of the ranks. `gather` is called exactly once.

        The keys themselves are sent only when some rank has a new one.
        """
        has_new_key = not own.keys() <= self._keys.keys()
        values, has = [own.get(key, 0) for key in self._keys], [key in own for key in self._keys]
        by_rank = (gather or self.gather_numbers)(np.array([has_new_key, *values, *has], np.float32).tolist())
        news, *sums = map(sum, zip(*by_rank, strict=True))
        if news:
            self._keys |= {key: None for keys in self.gather(list(own)) for key in keys}
            return self.totals(own)
        return {key: sums[k] for k, key in enumerate(self._keys) if sums[len(values) + k]}

    def gather_rows(self, rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Every rank's rows, of which rank k has sizes[k]."""
        padded = rows.new_zeros((self.count + 1, max(*sizes, 1), *rows.shape[1:]))
        padded[-1, : len(rows)] = rows
        with noticing_loss():
            dist.all_gather(list(padded[:-1]), padded[-1], self.tensor_group)
        return [part[:size] for part, size in zip(padded, sizes, strict=False)]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for flat in _flattened(tensors if self.count > 1 else ()):
            with noticing_loss():
                dist.broadcast(flat, 0, self.tensor_group)


def _attempt(store: Any, n_ranks: int) -> int:
    """torchrun's store outlives a restart, with the dead ranks' addresses. Its nodes may count restarts differently."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(n_ranks):
        return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    return int(store.add("fastexp/joined", 1) - 1) // n_ranks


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
def noticing_loss() -> Iterator[None]:
    """Tell the end of another rank from a fault of this one."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error).lower() for words in ("by peer", "connection closed", "broken pipe")):
            raise RankLost from error
        raise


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
