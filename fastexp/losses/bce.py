"""Binary cross entropy."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.losses.precision import working_dtype


class BCELoss(nn.Module):
    """The mean over (B,) logits and labels. Unlike torch's `BCELoss` it takes logits, which cannot round to 0 or 1."""

    head = "logit"

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        dtype = working_dtype(logits)
        return F.binary_cross_entropy_with_logits(logits.to(dtype), labels.to(dtype))
