"""The settings that turn text into tokens."""

from dataclasses import dataclass
from typing import Literal

from fastexp.datasets.translation.segmentation import Segmentation


@dataclass(frozen=True)
class Tokenising:
    vocab_size: int
    character_coverage: float
    max_length: int
    segmentation: Segmentation | Literal["auto"]
    lossless: bool | Literal["auto"]
