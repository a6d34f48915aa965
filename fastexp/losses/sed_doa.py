"""SALSA's loss, with separate terms for sound event detection (SED) and direction of arrival (DOA)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.tensors import working_dtype
from fastexp.support.errors import ArgumentError, check_range


class SedDoaLoss(nn.Module):
    """A weighted sum of a sound event detection loss and a direction-of-arrival loss, as in SALSA.

    Args:
        sed_weight: The weight of the mean binary cross entropy of each class's activity.
        doa_weight: The weight of the mean of |Δx| + |Δy| + |Δz| over the active classes, which is 0 if none is active.
    """

    head = "sed_doa"

    def __init__(self, *, sed_weight: float = 0.3, doa_weight: float = 0.7) -> None:
        super().__init__()
        check_range("sed_weight", sed_weight, at_least=0)
        check_range("doa_weight", doa_weight, at_least=0)
        self.sed_weight = sed_weight
        self.doa_weight = doa_weight

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the scalar loss.

        Args:
            output: (B, T, 4C) floats: the activity logits of the C classes, then all their x, all y and all z.
            target: The same layout, with activities of 0 or 1.
        """
        sed, doa = self.weighted_sums(output, target)
        active: Tensor = target.unflatten(-1, (4, -1))[..., 0, :]
        return sed / active.numel() + doa / active.sum().clamp(min=1)

    def weighted_sums(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return both weighted terms as sums, so that micro-batches can be divided by the whole batch's counts."""
        if output.shape != target.shape or output.shape[-1] % 4:
            raise ArgumentError(f"output and target must both be (B, T, 4C), not {output.shape} and {target.shape}.")
        output, target = (values.to(working_dtype(output)).unflatten(-1, (4, -1)) for values in (output, target))
        sed = F.binary_cross_entropy_with_logits(output[..., 0, :], target[..., 0, :], reduction="sum")
        doa = ((output - target)[..., 1:, :].abs() * target[..., :1, :]).sum()
        return self.sed_weight * sed, self.doa_weight * doa
