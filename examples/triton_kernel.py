"""Check a Triton kernel against plain torch: RMSNorm, forward and backward.

    python examples/triton_kernel.py                       # on a GPU
    TRITON_INTERPRET=1 python examples/triton_kernel.py    # on the CPU, where the times mean nothing

Like most kernels, it computes in float32 whatever it is given.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from fastexp import check_pair

EPS = 1e-6


def reference(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight).to(x.dtype)


@triton.jit
def forward_kernel(
    x: tensor, weight: tensor, y: tensor, scales: tensor, width: tensor, eps: tensor, block: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, block)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(scales + row, scale)
    tl.store(y + row * width + columns, values * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def backward_kernel(
    x: tensor, weight: tensor, scales: tensor, dy: tensor, dx: tensor, width: tensor, block: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, block)
    inside, scale = columns < width, tl.load(scales + row).to(tl.float32)
    normed = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32) * scale
    upstream = tl.load(dy + row * width + columns, inside, 0.0).to(tl.float32)
    upstream *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(dx + row * width + columns, scale * (upstream - normed * tl.sum(upstream * normed) / width), inside)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        y, scales = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        forward_kernel[len(x),](x, weight, y, scales, x.shape[1], EPS, triton.next_power_of_2(x.shape[1]))
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, scales = ctx.saved_tensors
        dx = torch.empty_like(x)
        backward_kernel[len(x),](x, weight, scales, dy.contiguous(), dx, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return dx, (dy.float() * x * scales[:, None]).sum(0).to(weight.dtype)


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # One width fills its block, and one does not.
    cases = [(torch.randn(5, width, device=device), torch.randn(width, device=device)) for width in (64, 100)]
    print(check_pair(reference, RMSNorm.apply, cases).require())
