"""What a user's loss is a mean over, which decides how the losses of several batches or micro-batches add up.

It is measured and not assumed: weighted by the right counts, the gradients of two half batches give that of the whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fastexp.parity.running.arithmetic import eager
from fastexp.parity.running.state import Snapshot

Average = Literal["targets", "next_tokens", "rows", "batch"]
SAMPLED_ELEMENTS = 4096
NOISE, TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-5, 1e-3, 5e-2


class Cut(NamedTuple):
    """A batch, and its two halves, each collated by itself as a micro-batch is."""

    whole: Any
    halves: Sequence[Any]


@dataclass(frozen=True)
class Mean:
    """One way to average a loss. Without an `ignore_index`, the negative targets are the ignored ones."""

    over: Average
    ignore_index: int | None
    class_weights: Tensor | None = field(compare=False)

    def __str__(self) -> str:
        ignoring = "" if self.ignore_index is None or self.over == "rows" else f" other than {self.ignore_index}"
        return f"a mean over {self.over.replace('_', ' ')}{ignoring}"

    def count(self, target: Any, n_rows: int) -> float:
        if self.over in ("rows", "batch") or not isinstance(target, Tensor):
            return n_rows
        if self.over == "next_tokens" and target.ndim > 1:
            target = target[:, 1:]
        if target.is_floating_point():
            return int(target.numel())
        counted = self.counted(target)
        if self.class_weights is None:
            return int(counted.sum())
        return float(self.class_weights.to(target.device)[target[counted].long()].sum())

    def counted(self, target: Tensor) -> Tensor:
        return target >= 0 if self.ignore_index is None else target != self.ignore_index


def find_mean(
    task: nn.Module,
    mean_loss: Callable[[Any], Tensor],
    count: Callable[[Mean, Any], float],
    cuts: Sequence[Cut],
    candidates: Sequence[Mean],
) -> Mean | None:
    """The candidate that fits best, the first of those that fit alike, or None. The task is left as it was."""
    weights = [weight for weight in task.parameters() if weight.requires_grad]
    misfits, size = dict.fromkeys(candidates, 0.0), 0.0
    before = Snapshot([task], {})
    task.eval()
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    with eager(), torch.backends.cudnn.flags(enabled=False):
        for whole, halves in cuts:
            counts = {mean: [count(mean, half) for half in halves] for mean in candidates}
            if not all(counts[candidates[0]]):
                continue
            expected, first, second = (_gradient_sample(mean_loss(batch), weights) for batch in (whole, *halves))
            size += float(expected.square().sum())
            for mean, (a, b) in counts.items():
                # The whole has padding that its halves may lack, and a mean that counts that is not the loss's.
                for total in (a + b, count(mean, whole)):
                    misfits[mean] += float(((a * first + b * second) / (total or 1) - expected).square().sum())
    task.train()
    before.restore()
    if not size > 0:
        return None
    errors = {mean: max((misfit / size) ** 0.5, NOISE) for mean, misfit in misfits.items()}
    best = min(errors, key=errors.__getitem__)
    is_half = any(weight.element_size() < 4 for weight in weights)
    return best if errors[best] < (HALF_PRECISION_TOLERANCE if is_half else TOLERANCE) else None


def _gradient_sample(loss: Tensor, weights: Sequence[Tensor]) -> Tensor:
    loss.backward()
    samples = []
    for weight in weights:
        gradient, weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense(), None
        samples.append(gradient.flatten()[:: 1 + weight.numel() // SAMPLED_ELEMENTS].real.float().cpu().clone())
    return torch.cat(samples)
