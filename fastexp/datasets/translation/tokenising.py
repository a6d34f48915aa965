"""The options of tokenising a corpus, and its result."""

from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.translation.segmentation import Segmentation


@dataclass(frozen=True)
class Tokenising:
    vocab_size: int
    character_coverage: float
    max_length: int
    segmentation: Segmentation | Literal["auto"]
    lossless: bool | Literal["auto"]


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    """Of all sentences, end to end."""
    sizes: NDArray[np.int32]
    is_altered: NDArray[np.bool_]
    """Whether decoding a sentence's ids gives other words."""

    @classmethod
    def of(cls, ids: list[list[int]], is_altered: list[bool]) -> "Encoded":
        sizes = np.fromiter(map(len, ids), np.int32, len(ids))
        return cls(np.fromiter(chain.from_iterable(ids), np.uint32), sizes, np.array(is_altered, bool))
