"""Summing the ranks' gradients: dense ones by DistributedDataParallel, and sparse ones, which NCCL lacks, by rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastexp.engine.distributed import Ranks, noticing_loss
from fastexp.kernels.sparse import is_table_gradient, merged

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
        """Returns the totals of the ranks' `numbers`. A parameter that no rank has used gets no gradient."""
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
        """A model may freeze and unfreeze its parameters as it trains."""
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
    """DDP's default is the mean, but each rank's loss is already divided by the count of the global batch."""
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return summed


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """It may give a parameter its gradient in several parts, which DDP refuses."""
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
