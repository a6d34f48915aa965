"""Between the backward pass and the optimizer: the gradients' norm, clipping, and float16's loss scale.

torch's own clipping refuses the sparse gradients of tables, and its GradScaler would make the host wait a second time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastexp.kernels.sparse import is_table_gradient, merged, totals_among_zeros

FIRST_SCALE, STEPS_TO_DOUBLE = 2.0**16, 2000


def gradient_norm(parameters: Sequence[nn.Parameter]) -> Tensor:
    """It stays on the device. The gradients of a repeated row add up before they are squared."""
    values: list[Tensor] = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if not gradient.is_cpu and is_table_gradient(gradient):
            values.append(totals_among_zeros(gradient)[0])
        elif gradient.is_sparse:
            parameter.grad = merged(gradient)
            values.append(parameter.grad.values())
        else:
            values.append(gradient)
    norms = torch._foreach_norm(values) if values else [torch.zeros(())]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return total


def scale_gradients(parameters: Sequence[nn.Parameter], factor: float) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if factor != 1 and gradients:
        torch._foreach_mul_([g._values() if g.is_sparse else g for g in gradients], factor)


@dataclass
class LossScale:
    """Multiplies the loss, so that small gradients survive float16. It halves at an overflow, and grows back slowly."""

    value: float = FIRST_SCALE
    good_steps: int = 0

    def overflowed(self, norm: float) -> bool:
        """Adapt to a step's gradient norm. If even a scale of 1 overflows, the scale is not the cause."""
        if not math.isfinite(norm) and self.value > 1:
            self.value, self.good_steps = self.value / 2, 0
            return True
        self.good_steps += 1
        if self.good_steps == STEPS_TO_DOUBLE:
            self.value, self.good_steps = self.value * 2, 0
        return False
