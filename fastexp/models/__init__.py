"""Models."""

from fastexp.models.clip_encoder import ClipEncoder
from fastexp.models.dlrm import DLRM
from fastexp.models.nat import NATransformer

__all__ = ["DLRM", "ClipEncoder", "NATransformer"]
