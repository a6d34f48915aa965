"""The layout of a click log's rows, before and after encoding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

N_DENSE, N_IDS = 13, 26

# A field's role is its position in the standard row: the label, then the dense values, then the ids.
LABEL, FIRST_DENSE, FIRST_ID, N_FIELDS = 0, 1, 1 + N_DENSE, 1 + N_DENSE + N_IDS
IGNORED = -1

NO_LABEL = -1
MAX_DENSE = 2**31 - 1
MISSING_DENSE = -(2**31)

# The same numbering as torchrec's, which leaves index 0 unused.
MISSING_INDEX, UNKNOWN_INDEX, FIRST_INDEX = 0, 1, 2


class RawRows(NamedTuple):
    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[Any]  # (n, 13) int32 with MISSING_DENSE, or float32 with NaN if already transformed
    ids: NDArray[np.uint32]  # (26, n), so that each column is contiguous; 0 where missing
    missing_ids: NDArray[np.uint32]  # (n,) with bit k set where id k is missing

    def select(self, rows: slice | NDArray[np.bool_]) -> "RawRows":
        return RawRows(self.labels[rows], self.dense[rows], self.ids[:, rows], self.missing_ids[rows])


class Rows(NamedTuple):
    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[np.float32]  # (n, 13)
    ids: NDArray[np.uint32]  # (n, 26)


class Leniency(NamedTuple):
    empty_label_is_zero: bool = False
    skip_bad_rows: bool = False


@dataclass
class Tally:
    """Statistics from reading one file."""

    rows: int = 0
    blank: int = 0
    trimmed: int = 0
    bad: int = 0
    first_bad: str | None = None
    minimum: int = MAX_DENSE  # the smallest dense value, with missing ones counted as 0
