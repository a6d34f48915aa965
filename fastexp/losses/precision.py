"""The dtype in which losses are accumulated."""

import torch
from torch import Tensor


def working_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype of `values`, promoted to at least float32."""
    return torch.promote_types(values.dtype, torch.float32)
