"""Binary cross entropy."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.tensors import working_dtype


class BCELoss(nn.Module):
    """Binary cross entropy. Unlike `torch.nn.BCELoss` it takes logits, since probabilities can round to 0 or 1."""

    head = "logit"

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss as a scalar, computed in at least float32.

        Args:
            logits: (B,) float, the log-odds of the positive class.
            labels: (B,) 0 or 1, of any real dtype.
        """
        dtype = working_dtype(logits)
        return F.binary_cross_entropy_with_logits(logits.to(dtype), labels.to(dtype))
