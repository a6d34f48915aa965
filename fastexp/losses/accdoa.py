"""The activity-coupled Cartesian direction of arrival (Shimada et al., 2021, arXiv:2010.15306)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.tensors import working_dtype
from fastexp.support.errors import ArgumentError


class ACCDOALoss(nn.Module):
    """The ACCDOA loss: the mean squared error of one direction vector per class, which is 0 for a silent class."""

    head = "accdoa"

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the scalar loss of two (B, T, 3C) tensors, which hold x for all C classes, then y, then z."""
        if output.shape != target.shape:
            raise ArgumentError(
                f"target must have the output's shape, {tuple(output.shape)}, not {tuple(target.shape)}."
            )
        dtype = working_dtype(output)
        return F.mse_loss(output.to(dtype), target.to(dtype))
