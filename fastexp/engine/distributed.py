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
from torch.nn.parallel import DistributedDataParallel

from fastexp.engine.shards import Shards
from fastexp.kernels.tensors import is_table_gradient, merged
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
        self.host_group: Any = None
        self.tensor_group: Any = None
        self._keys: dict[Any, None] = {}
        if self.count > 1 and not dist.is_initialized():
            if member.rendezvous.startswith("file:") and sys.platform == "linux":  # All are on this machine.
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store, *_ = next(rendezvous(member.rendezvous, self.rank, self.count, timeout=PREPARING_TIMEOUT))
            store.set_timeout(PREPARING_TIMEOUT)
            store = dist.PrefixStore(f"attempt {_attempt(store, self.count)}", store)  # type: ignore[attr-defined]
            dist.init_process_group("gloo", None, PREPARING_TIMEOUT, self.count, self.rank, store)

    def start_training(self, device: torch.device, *, shards: bool = False) -> None:
        if shards and not dist.is_initialized():  # FSDP2 and TorchRec need a group, even of one.
            if sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())  # type: ignore[attr-defined]
        if self.count > 1 or shards:
            with noticing_loss():
                self.host_group = self.tensor_group = dist.new_group(timeout=TRAINING_TIMEOUT, backend="gloo")
                if device.type == "cuda":
                    self.tensor_group = dist.new_group(timeout=TRAINING_TIMEOUT, backend="nccl")

    def wait(self) -> None:
        self.gather(None)

    def leave(self) -> None:
        if self.tensor_group is not None:
            self.wait()
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.count
        if self.count > 1:
            with noticing_loss():
                dist.all_gather_object(values, value, self.host_group)
        return values

    def from_first(self, value: Any) -> Any:
        box = [value]
        if self.count > 1:
            with noticing_loss():
                dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Return every rank's numbers, of which all have equally many. Nothing is pickled."""
        if self.count == 1:
            return [list(numbers)]
        table = torch.tensor([numbers] * (self.count + 1), dtype=torch.float64)
        with noticing_loss():
            dist.all_gather(list(table[:-1]), table[-1], self.host_group)
        return table[:-1].tolist()

    def totals(self, own: Mapping[Any, float], gather: GatherNumbers | None = None) -> dict[Any, float]:
        """Return each key's numbers as float32, summed in the order of the ranks. `gather` is called exactly once.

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
        """Return every rank's rows, of which rank k has sizes[k]."""
        padded = rows.new_zeros((self.count + 1, max(*sizes, 1), *rows.shape[1:]))
        padded[-1, : len(rows)] = rows
        with noticing_loss():
            dist.all_gather(list(padded[:-1]), padded[-1], self.tensor_group)
        return [part[:size] for part, size in zip(padded, sizes, strict=False)]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for flat in _flattened(tensors if self.count > 1 else ()):
            with noticing_loss():
                dist.broadcast(flat, 0, self.host_group if flat.is_cpu else self.tensor_group)

    def whole_rows(self, shards: Shards) -> Iterator[tuple[int, Tensor]]:
        """Yield a sharded tensor on every rank's host, some rows at a time, each with the index of its first."""
        for start, stop in shards.row_ranges():
            rows = shards.among_zeros(start, stop)
            words = torch.int32 if rows.itemsize % 4 == 0 else torch.uint8  # A sum of floats would lose -0.
            with noticing_loss():
                dist.all_reduce(rows.view(words), group=self.host_group)
            yield start, rows


def _attempt(store: Any, n_ranks: int) -> int:
    # torchrun's store outlives a restart, with the dead ranks' addresses. Its nodes may count restarts differently.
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
    """Give the loss all ranks' rows in the block. So each computes the whole loss, and its own rows' gradient."""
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


# Summing the ranks' gradients: dense ones by DistributedDataParallel, and sparse ones, which NCCL lacks, by rows.

CARRIED_NUMBERS = 64
UNUSED, DENSE = -1, -2
"""The kinds of gradient besides a sparse one, which is described by its number of rows."""


class GradientSum:
    """Call `backward` with the loss of each micro-batch, and then `finish`.

    DDP reduces its buckets during the last micro-batch's backward pass, and `finish` hands it whatever that did not
    reach. That is everything, with the same buckets and so the same bits, in the first step, which shows which
    gradients are sparse; on a rank without rows; with reentrant checkpointing; and in a checked run, whose checks
    would lose DDP's hooks.

    A collective costs a small model as much as its gradients do, so the step's few numbers travel in the last bucket.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], ranks: Ranks, *, is_checked: bool) -> None:
        self._all, self._ranks, self._is_checked = parameters, ranks, is_checked
        self._trainable: list[int] = []
        self._dense: list[nn.Parameter] = []
        self._tables: list[nn.Parameter] = []
        self._ddp: DistributedDataParallel | None = None
        self._unreached: list[nn.Parameter] | None = None
        self._is_reentrant = False

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        if not self._is_current():
            self._is_reentrant |= _has_reentrant_checkpoint(loss)
        elif is_last and not self._is_reentrant:
            before = list(map(_gradient_version, self._dense))
            with noticing_loss():
                self._start()
                loss.backward()
            self._unreached = [p for p, old in zip(self._dense, before, strict=True) if _gradient_version(p) == old]
            return
        loss.backward()

    def finish(self, numbers: Mapping[Any, float]) -> dict[Any, float]:
        """Sum the gradients, and return the totals of the ranks' `numbers`."""
        # A parameter that no rank has used gets no gradient.
        with noticing_loss():
            if not self._is_current():
                self._connect()
            totals = self._ranks.totals(numbers, self._reduce_with)
            if self._tables:
                _sum_tables(self._tables, self._ranks)
        if self._is_checked:
            self._ddp = None
        return totals

    def _is_current(self) -> bool:
        # A model may freeze and unfreeze its parameters as it trains.
        return self._ddp is not None and self._trainable == [id(p) for p in self._all if p.requires_grad]

    def _connect(self) -> None:
        trainable = [p for p in self._all if p.requires_grad]
        by_rank = self._ranks.gather_numbers([p.grad is not None and p.grad.is_sparse for p in trainable])
        is_table = {id(p): any(flags) for p, *flags in zip(trainable, *by_rank, strict=True)}
        self._trainable = list(is_table)
        self._dense, self._tables = ([p for p in trainable if is_table[id(p)] == kind] for kind in (False, True))
        size = len(self._dense) + self._ranks.count * CARRIED_NUMBERS
        self._carrier = nn.Parameter(torch.zeros(size, device=trainable[0].device))
        group, parameters = self._ranks.tensor_group, [self._carrier, *self._dense]
        holder, own = _Parameters(parameters), [parameter.grad for parameter in parameters]
        holder.zero_grad()
        self._ddp = DistributedDataParallel(holder, process_group=group, init_sync=False, gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(group, _sum_bucket)

        # DDP orders its buckets as its first gradients come. With zeros in a fixed order, a resumed run gets the same.
        self._start()
        for parameter in reversed(parameters):
            parameter.backward(torch.zeros_like(parameter))
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad = gradient

    def _start(self) -> None:
        assert self._ddp is not None
        self._ddp()

    def _reduce_with(self, numbers: Sequence[float]) -> list[list[float]]:
        """End the reduction, and return every rank's numbers. The carrier also counts each parameter's users."""
        if (unreached := self._unreached) is None:
            unreached = self._dense
            self._start()
        self._unreached, n_dense, fits = None, len(self._dense), len(numbers) <= CARRIED_NUMBERS
        carried = np.zeros(len(self._carrier), np.float32)
        carried[:n_dense] = [parameter.grad is not None for parameter in self._dense]
        if fits:
            carried[n_dense:].reshape(self._ranks.count, -1)[self._ranks.rank, : len(numbers)] = numbers
        gradients = [*map(torch.zeros_like, unreached), torch.from_numpy(carried).to(self._carrier.device)]
        torch.autograd.backward([*unreached, self._carrier], gradients)

        assert self._carrier.grad is not None
        carried, self._carrier.grad = self._carrier.grad.numpy(force=True), None
        for k in np.flatnonzero(carried[:n_dense] == 0):
            self._dense[k].grad = None
        if not fits:
            return self._ranks.gather_numbers(numbers)
        by_rank: list[list[float]] = carried[n_dense:].reshape(self._ranks.count, -1)[:, : len(numbers)].tolist()
        return by_rank


class _Parameters(nn.Module):
    """DDP needs only these, and a call before each backward pass that it is to reduce."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        pass


def _gradient_version(parameter: nn.Parameter) -> tuple[int, int] | None:
    return None if parameter.grad is None else (parameter.grad.data_ptr(), parameter.grad._version)


def _sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    # DDP's default is the mean, but each rank's loss is already divided by the count of the global batch.
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return summed


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    # It may give a parameter its gradient in several parts, which DDP refuses.
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return any("Checkpoint" in node.name() for node in seen)


def _sum_tables(tables: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """Sparse gradients are all-gathered as indices and values, unless some rank has a dense one."""
    for table in tables:
        if table.grad is not None and table.grad.is_sparse:
            table.grad = merged(table.grad) if is_table_gradient(table.grad) else table.grad.to_dense()
    own = [UNUSED if p.grad is None else p.grad._nnz() if p.grad.is_sparse else DENSE for p in tables]
    for table, *kinds in zip(tables, *ranks.gather_numbers(own), strict=True):
        if DENSE in kinds:
            table.grad = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
            dist.all_reduce(table.grad, group=ranks.tensor_group)
        elif max(kinds) > UNUSED:
            table.grad = _joined_rows(table, [max(int(kind), 0) for kind in kinds], ranks)


def _joined_rows(table: Tensor, sizes: list[int], ranks: Ranks) -> Tensor:
    nothing = table.new_empty(0, dtype=torch.int64), table.detach()[:0]
    own = nothing if table.grad is None else (table.grad._indices()[0], table.grad._values())
    rows, values = (torch.cat(ranks.gather_rows(part, sizes)) for part in own)
    return torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False)
