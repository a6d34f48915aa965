"""Cutting a global batch into shares, for several ranks and for accumulation."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

FEWEST_ROWS = 2
"""Batch normalisation needs that many. A batch that is too small for all shares leaves some empty."""


class Share(NamedTuple):
    number: int
    rows: slice

    @property
    def size(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def stream(self) -> tuple[int, ...]:
        """What sets its randomness apart from that of the step's other shares."""
        return (self.number,) if self.number else ()


@dataclass(frozen=True)
class Sharing:
    rank: int = 0
    n_ranks: int = 1
    per_rank: int = 1
    couples_rows: bool = False

    def sizes(self, n_rows: int) -> list[int]:
        """Of the shares that are not empty. Share k is for rank k modulo their number."""
        n_shares = min(self.n_ranks * self.per_rank, max(n_rows // FEWEST_ROWS, 1))
        if self.couples_rows and n_shares < self.n_ranks:  # Joining rows takes every rank, or none.
            n_shares = 1
        return [(n_rows + k) // n_shares for k in reversed(range(n_shares))]

    def own(self, n_rows: int) -> list[Share]:
        if self.n_ranks == self.per_rank == 1:
            return [Share(0, slice(0, n_rows))]
        sizes = self.sizes(n_rows)
        shares = [
            Share(k, slice(end - size, end)) for k, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        ]
        return shares[self.rank :: self.n_ranks]
