"""SALSA's loss, which detects classes and regresses their directions apart."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.losses.precision import working_dtype
from fastexp.support.errors import ArgumentError, check_range


class SedDoaLoss(nn.Module):
    """The mean binary cross entropy of activity, plus the mean over active classes of |Δx| + |Δy| + |Δz|, or 0.

    Output and target are (B, T, 4C): the activity of all classes, as logits in the output, and then all x, y and z.
    """

    head = "sed_doa"

    def __init__(self, *, sed_weight: float = 0.3, doa_weight: float = 0.7) -> None:
        super().__init__()
        check_range("sed_weight", sed_weight, at_least=0)
        check_range("doa_weight", doa_weight, at_least=0)
        self.sed_weight = sed_weight
        self.doa_weight = doa_weight

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        sed, doa = self.weighted_sums(output, target)
        active: Tensor = target.unflatten(-1, (4, -1))[..., 0, :]
        return sed / active.numel() + doa / active.sum().clamp(min=1)

    def weighted_sums(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The two terms before they are divided, for a batch that is trained in parts."""
        if output.shape != target.shape or output.shape[-1] % 4:
            raise ArgumentError(f"output and target must both be (B, T, 4C), not {output.shape} and {target.shape}.")
        output, target = (values.to(working_dtype(output)).unflatten(-1, (4, -1)) for values in (output, target))
        sed = F.binary_cross_entropy_with_logits(output[..., 0, :], target[..., 0, :], reduction="sum")
        doa = ((output - target)[..., 1:, :].abs() * target[..., :1, :]).sum()
        return self.sed_weight * sed, self.doa_weight * doa
