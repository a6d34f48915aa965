"""The options and results that all implementations of the triplet loss share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from fastexp.support.errors import check_choice, check_range

Mining = Literal["hard", "all", "semihard"]
Distance = Literal["euclidean", "cosine"]
Reduction = Literal["mean", "mean_active", "sum"]


@dataclass(frozen=True)
class Rule:
    mining: Mining
    margin: float | None
    distance: Distance
    reduction: Reduction = "mean"

    def __post_init__(self) -> None:
        check_choice("mining", self.mining, get_args(Mining))
        check_choice("distance", self.distance, get_args(Distance))
        check_range("margin", self.margin, at_least=0)
        check_choice("reduction", self.reduction, get_args(Reduction))

    @property
    def divisor(self) -> int | None:
        """The index in `Result.tally` of the count that divides the summed loss, or None for no division."""
        return {"mean": 0, "mean_active": 1, "sum": None}[self.reduction]


class Triplets(NamedTuple):
    """Equally long vectors of row indices."""

    anchors: Tensor
    positives: Tensor
    negatives: Tensor


class Result(NamedTuple):
    loss: Tensor
    tally: Tensor
    """(4,): the numbers of mined and of active triplets, and the sums of d(a, p) and of d(a, n) over the mined."""

    @classmethod
    def of(cls, total: Tensor, tally: Tensor, rule: Rule) -> "Result":
        return cls(total if rule.divisor is None else total / tally[rule.divisor].clamp(min=1).to(total.dtype), tally)
