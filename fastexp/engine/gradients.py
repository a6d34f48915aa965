"""Summing the ranks' gradients: dense ones by DistributedDataParallel, and sparse ones, which NCCL lacks, by rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastexp.engine.distributed import Ranks, noticing_loss
from fastexp.kernels.sparse import is_table_gradient, merged

UNUSED, DENSE = -1, -2
"""The kinds of gradient besides a sparse one, which is described by its number of rows."""


class GradientSum:
    """Call `backward` with the loss of each micro-batch, and then `finish`.

    DDP reduces its buckets during the last micro-batch's backward pass. Where it cannot, `finish` sends the same
    buckets afterwards, which gives the same bits: in the first step, which shows which gradients are sparse; on a rank
    without rows; with reentrant checkpointing; and in a checked run, whose checks would lose DDP's hooks.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], ranks: Ranks, *, is_checked: bool) -> None:
        self._all, self._ranks, self._is_checked = parameters, ranks, is_checked
        self._trainable: list[int] = []
        self._dense: list[nn.Parameter] = []
        self._tables: list[nn.Parameter] = []
        self._ddp: DistributedDataParallel | None = None
        self._is_reentrant = self._is_summed = False

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        if not self._is_current():
            self._is_reentrant |= _has_reentrant_checkpoint(loss)
        elif is_last and not self._is_reentrant:
            self._reduce(loss)
            return
        loss.backward()

    def finish(self) -> None:
        """A parameter that no rank has used gets no gradient."""
        if not self._is_current():
            self._connect()
        if not self._is_summed:
            self._reduce(sum(p.sum().real * 0 for p in self._dense if p.grad is not None))
        if self._tables:
            _sum_tables(self._tables, self._ranks)
        self._is_summed = False
        if self._is_checked:
            self._ddp = None

    def _is_current(self) -> bool:
        """A model may freeze and unfreeze its parameters as it trains."""
        return self._ddp is not None and self._trainable == [id(p) for p in self._all if p.requires_grad]

    def _connect(self) -> None:
        trainable = [p for p in self._all if p.requires_grad]
        by_rank = self._ranks.gather_numbers([p.grad is not None and p.grad.is_sparse for p in trainable])
        is_table = {id(p): any(flags) for p, *flags in zip(trainable, *by_rank, strict=True)}
        self._trainable = list(is_table)
        self._dense, self._tables = ([p for p in trainable if is_table[id(p)] == kind] for kind in (False, True))
        self._ddp = DistributedDataParallel(
            _Anchored(self._dense, trainable[0].device),
            process_group=self._ranks.tensor_group,
            init_sync=False,
            # This also keeps DDP from rebuilding its buckets after a step, so a resumed run adds in the same order.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(self._ranks.tensor_group, _sum_bucket)

    def _reduce(self, loss: Tensor | int) -> None:
        assert self._ddp is not None
        with noticing_loss():
            self._ddp(loss).backward()
        self._is_summed = True


class _Anchored(nn.Module):
    """Passes a loss on. DDP only starts once some gradient is ready, so one parameter always has a gradient."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros((), device=device))
        self.dense = nn.ParameterList(parameters)

    def forward(self, loss: Tensor | int) -> Tensor:
        return self.anchor + loss


def _sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    """DDP's default is the mean, but each rank's loss is already divided by the count of the global batch."""
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return summed


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """It hides its parameters from DDP's search for unused ones."""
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
            with noticing_loss():
                dist.all_reduce(table.grad, group=ranks.tensor_group)
        elif max(kinds) > UNUSED:
            table.grad = _joined_rows(table, [max(int(kind), 0) for kind in kinds], ranks)


def _joined_rows(table: Tensor, sizes: list[int], ranks: Ranks) -> Tensor:
    nothing = table.new_empty(0, dtype=torch.int64), table.detach()[:0]
    own = nothing if table.grad is None else (table.grad._indices()[0], table.grad._values())
    rows, values = (torch.cat(ranks.gather_rows(part, sizes)) for part in own)
    return torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False)
