"""A fast loss of one's own, beside its reference: cross entropy plus PaLM's z-loss (Chowdhery et al., 2022).

python -m fastexp.train --config-dir examples/conf -m dataset=text loss=z_loss impl=reference,optimized
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ZLoss(nn.Module):
    """The mean over rows of `cross entropy + weight * logsumexp(logits) ** 2`.

    Args:
        impl: "reference" or "optimized". An argument of this name makes the class an implementation pair.
        weight: How strongly the softmax's normaliser is pulled towards 1.
    """

    def __init__(self, impl: str = "optimized", weight: float = 1e-4) -> None:
        super().__init__()
        self.impl, self.weight = impl, weight

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (N, V) for `targets` (N,)."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.impl == "reference":
            return F.cross_entropy(logits, targets) + self.weight * logits.logsumexp(1).square().mean()
        loss: Tensor = _OnePass.apply(logits, targets, self.weight)
        return loss


class _OnePass(torch.autograd.Function):
    """Both terms share one softmax, and their gradient is that softmax scaled by row, less the one-hot targets."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, weight: float) -> Tensor:
        peaks = logits.amax(1, keepdim=True)
        exponentials = (logits - peaks).exp_()
        sums = exponentials.sum(1, keepdim=True)
        log_z = peaks + sums.log()
        ctx.save_for_backward(exponentials, (1 + 2 * weight * log_z) / sums, targets[:, None])
        return (sums.log() + (peaks - logits.gather(1, targets[:, None])) + weight * log_z.square()).mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        exponentials, factors, targets = ctx.saved_tensors
        per_row = upstream / len(targets)
        gradient = exponentials * (factors * per_row)
        return gradient.scatter_add_(1, targets, -per_row.expand(targets.shape)), None, None
