"""Models."""

from fastexp.models.autoregressive import AutoregressiveTransformer
from fastexp.models.clip_encoder import ClipEncoder
from fastexp.models.dlrm import DCN, DLRM
from fastexp.models.nat import NATransformer
from fastexp.models.seld import SeldCRNN, SeldResNet

__all__ = ["DCN", "DLRM", "AutoregressiveTransformer", "ClipEncoder", "NATransformer", "SeldCRNN", "SeldResNet"]
