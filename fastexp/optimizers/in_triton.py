"""One Triton kernel that sums the gradients of repeated rows and updates an embedding table.

Its integers are annotated as tensors, since `int` would force them to 32 bits and keep loads from being vectorised.
"""

from typing import Literal, get_args

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

Rule = Literal["sgd", "adagrad", "rowwise_adagrad"]
TILE_ELEMENTS = 512


def update_table(rule: Rule, table: Tensor, sums: Tensor, gradient: Tensor, lr: float, eps: float) -> None:
    """Update `table` in place. A stable sort fixes the order of each row's sum, so the result is deterministic."""
    rows, values = gradient._indices()[0], gradient._values()
    fits_32_bits = len(table) < 2**31  # 32-bit keys sort in half the radix passes.
    rows, places = (rows.int() if fits_32_bits else rows).sort(stable=True)
    columns = triton.next_power_of_2(table.shape[1])
    with torch.cuda.device_of(table):
        update_rows[(len(rows),)](
            *(table, *table.stride(), sums, rows, places, values, *values.stride(), len(rows), *table.shape),
            *(float(lr), float(eps)),
            RULE=rule,
            TILE=max(TILE_ELEMENTS // columns, 1),
            COLUMNS=columns,
            num_warps=min(max(columns // TILE_ELEMENTS, 1), 16),
            enable_fp_fusion=True,
        )


def self_test(device: torch.device) -> None:
    """Compare each rule with its dense formula, on repeated rows whose runs cross the edges of tiles."""
    generator, lr, eps = torch.Generator().manual_seed(0), 0.1, 1e-3
    rows = torch.tensor([3] * 9 + [0] * 4 + [5, 1], device="cpu")
    rows = rows[torch.randperm(len(rows), generator=generator, device="cpu")]
    for rule, dim in zip(get_args(Rule), (16, 65, 128), strict=True):
        table, values = (torch.randn(n, dim, generator=generator, dtype=torch.float32, device="cpu") for n in (7, 15))
        total = torch.zeros_like(table).index_add_(0, rows, values)
        squares = total.square().mean(1, keepdim=True) if rule == "rowwise_adagrad" else total.square()
        expected = table - lr * (total if rule == "sgd" else total / (squares.sqrt() + eps))
        table, sums = table.to(device), torch.zeros_like(squares, device=device)
        gradient = torch.sparse_coo_tensor(rows[None], values, table.shape, device=device, check_invariants=False)
        update_table(rule, table, sums, gradient, lr, eps)
        torch.testing.assert_close(table.cpu(), expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(sums.cpu(), squares * (rule != "sgd"), rtol=1e-4, atol=1e-4)


@triton.jit(do_not_specialize=["n_gradients", "n_rows"])
def update_rows(
    table: tensor,
    table_row_stride: tensor,
    table_column_stride: tensor,
    sums: tensor,
    rows: tensor,
    places: tensor,
    values: tensor,
    value_row_stride: tensor,
    value_column_stride: tensor,
    n_gradients: tensor,
    n_rows: tensor,
    dim: tensor,
    lr: tl.float64,
    eps: tl.float64,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Run one program per entry of the sorted `rows`. The first for each row sums and updates it; the others exit."""
    start = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + start).to(tl.int64)
    if (tl.load(rows + start - 1, start > 0, -1) == row) | (row < 0) | (row >= n_rows):
        return
    dtype: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    column = tl.arange(0, COLUMNS).to(tl.int64)
    used = column < dim

    partial = tl.zeros((TILE, COLUMNS), dtype)
    while tl.load(rows + start, start < n_gradients, -1) == row:
        k = start + tl.arange(0, TILE)
        in_run = tl.load(rows + k, k < n_gradients, -1) == row
        offsets = tl.load(places + k, in_run, 0)[:, None] * value_row_stride + column[None, :] * value_column_stride
        partial += tl.load(values + offsets, in_run[:, None] & used[None, :], 0).to(dtype)
        start += TILE
    step = tl.sum(partial, 0)

    if RULE == "adagrad":
        squares = tl.load(sums + row * dim + column, used, 0).to(dtype) + step * step
        step /= tl.sqrt(squares) + tl.full((), eps, dtype)
    elif RULE == "rowwise_adagrad":
        squares = tl.load(sums + row).to(dtype) + tl.sum(step * step) / dim
        step /= tl.sqrt(squares) + tl.full((), eps, dtype)
    weights = table + row * table_row_stride + column * table_column_stride
    updated = tl.load(weights, used, 0).to(dtype) - tl.full((), lr, dtype) * step

    tl.debug_barrier()  # Several threads may hold one element, and all must have read it before one writes.
    tl.store(weights, updated.to(table.dtype.element_ty), used)
    if RULE == "adagrad":
        tl.store(sums + row * dim + column, squares.to(sums.dtype.element_ty), used)
    elif RULE == "rowwise_adagrad":
        tl.store(sums + row, squares.to(sums.dtype.element_ty))
