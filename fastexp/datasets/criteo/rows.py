"""The layout of a click log's rows, before and after encoding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

N_DENSE, N_IDS = 13, 26  # in Criteo's own layout

# A field's role is its position in the standard row: the label, then the dense values, then the ids.
LABEL, FIRST_DENSE, FIRST_ID, N_FIELDS = 0, 1, 1 + N_DENSE, 1 + N_DENSE + N_IDS
IGNORED = -1
STANDARD_NAMES = ("label", *(f"I{k + 1}" for k in range(N_DENSE)), *(f"C{k + 1}" for k in range(N_IDS)))

NO_LABEL = -1
MAX_DENSE = 2**31 - 1
MISSING_DENSE = -(2**31)
MAX_LOG = 64  # A larger dense value is no logarithm.
NO_ID, BAD_ID = -1, -2
REPAIR = "Repair it. In training, dataset.skip_bad_rows=true skips such rows."

# The same numbering as torchrec's, which leaves index 0 unused.
MISSING_INDEX, UNKNOWN_INDEX, FIRST_INDEX = 0, 1, 2


class RawRows(NamedTuple):
    """A table's ids are codes from an `Interner`. There, 0 is the missing id alone, and `missing_ids` is not used."""

    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[Any]  # (n, n_dense) int32 with MISSING_DENSE, or float32 with NaN
    ids: NDArray[np.uint32]  # (n_ids, n), so that each column is contiguous; 0 where missing
    missing_ids: NDArray[np.uint32]  # (n,) with bit k set where id k is missing

    def select(self, rows: slice | NDArray[np.bool_]) -> "RawRows":
        return RawRows(self.labels[rows], self.dense[rows], self.ids[:, rows], self.missing_ids[rows])


class Rows(NamedTuple):
    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[np.float32]  # (n, n_dense)
    ids: NDArray[np.uint32]  # (n, n_ids)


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
    minimum: int = MAX_DENSE  # the smallest dense value, with missing ones counted as 0. For Criteo's integers only.
    maximum: float = 0.0  # the largest one. For tables only, as is the next.
    negative: int = 0

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.blank += later.blank
        self.trimmed += later.trimmed
        self.bad += later.bad
        self.negative += later.negative
        self.first_bad = self.first_bad or later.first_bad
        self.minimum, self.maximum = min(self.minimum, later.minimum), max(self.maximum, later.maximum)

    def notes(self, name: str) -> list[str]:
        """Return warnings of what was skipped or filled in, for the file of that name."""
        problems = [
            (self.blank, "blank line(s) skipped"),
            (self.trimmed, "line(s) with trimmed tabs read as having empty ids"),
            (self.bad, f"bad row(s) skipped, the first at {self.first_bad}"),
        ]
        return [f"{name}: {count:,} {text}." for count, text in problems if count]
