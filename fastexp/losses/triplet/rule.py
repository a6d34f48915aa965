"""What the forms of the triplet loss are told, and what they report."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from fastexp.support.errors import check_choice, check_range

Mining = Literal["hard", "all", "semihard"]
Distance = Literal["euclidean", "cosine"]


@dataclass(frozen=True)
class Rule:
    mining: Mining
    margin: float | None
    distance: Distance

    def __post_init__(self) -> None:
        check_choice("mining", self.mining, get_args(Mining))
        check_choice("distance", self.distance, get_args(Distance))
        check_range("margin", self.margin, at_least=0)


class Triplets(NamedTuple):
    """Equally long vectors of rows."""

    anchors: Tensor
    positives: Tensor
    negatives: Tensor


class Sums(NamedTuple):
    loss: Tensor
    """Over the mined triplets. Only this has a gradient."""
    tally: Tensor
    """(4,): how many were mined, how many of them are active, and their positive and negative distances, summed."""
