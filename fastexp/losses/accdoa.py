"""The activity-coupled Cartesian direction of arrival (Shimada et al., 2021, arXiv:2010.15306)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.losses.precision import working_dtype
from fastexp.support.errors import ArgumentError


class ACCDOALoss(nn.Module):
    """The mean squared error of (B, T, 3C) vectors: all x, then y, then z. Silent classes count too."""

    head = "accdoa"

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        if output.shape != target.shape:
            raise ArgumentError(
                f"target must have the output's shape, {tuple(output.shape)}, not {tuple(target.shape)}."
            )
        dtype = working_dtype(output)
        return F.mse_loss(output.to(dtype), target.to(dtype))
