"""The precision in which losses add up."""

import torch
from torch import Tensor


def working_dtype(values: Tensor) -> torch.dtype:
    """Sums of costs need at least float32."""
    return torch.promote_types(values.dtype, torch.float32)
