"""Models."""

from fastexp.models.dlrm import DLRM
from fastexp.models.nat import NATransformer

__all__ = ["DLRM", "NATransformer"]
