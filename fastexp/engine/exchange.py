"""What makes several ranks take the step that one would: summed gradients, and a loss that sees all rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastexp.engine.ranks import Ranks
from fastexp.kernels.sparse import is_table_gradient, merged
from fastexp.support.trees import map_leaves

DENSE = -1


def sum_gradients(parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """A table's gradient travels as its rows. A parameter that no rank has used keeps having no gradient."""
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
        if own.requires_grad:  # The task weights the loss by its share of the rows, which suits its value only.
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
