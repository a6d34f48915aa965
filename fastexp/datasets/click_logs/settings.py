"""The layout of a click log's rows, and the settings by which they are encoded and assigned to splits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.splits import SPLITS, n_held_out
from fastexp.support.errors import ArgumentError, InputError, check_choice

# The layout of a click log's rows, before and after encoding.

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

# A multi-hot column takes as many slots of a row as its largest bag of ids. `bag_sizes` has the slots of each column.
PADDING, MAX_BAG = 2**32 - 1, 1024
BagSizes = tuple[int, ...]


def slots_of(bag_sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(bag_sizes, initial=0))]


class RawRows(NamedTuple):
    """A table's ids are codes from an `Interner`. There, 0 is the missing id alone, and `missing_ids` is not used."""

    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[Any]  # (n, n_dense) int32 with MISSING_DENSE, or float32 with NaN
    ids: NDArray[np.uint32]  # (n_ids, n), so that each column is contiguous; 0 where missing
    missing_ids: NDArray[np.uint32]  # (n,) with bit k set where id k is missing
    bag_sizes: BagSizes = ()  # With these, `ids` has a row for each slot. Only a table's codes are padded.

    def select(self, rows: slice | NDArray[np.bool_]) -> "RawRows":
        return RawRows(self.labels[rows], self.dense[rows], self.ids[:, rows], self.missing_ids[rows], self.bag_sizes)


class Rows(NamedTuple):
    labels: NDArray[np.int8]  # (n,)
    dense: NDArray[np.float32]  # (n, n_dense)
    ids: NDArray[np.uint32]  # (n, n_ids), or (n, slots)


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
    bag_sizes: Sequence[int] = ()

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.blank += later.blank
        self.trimmed += later.trimmed
        self.bad += later.bad
        self.negative += later.negative
        self.first_bad = self.first_bad or later.first_bad
        self.minimum, self.maximum = min(self.minimum, later.minimum), max(self.maximum, later.maximum)
        self.bag_sizes = tuple(map(max, zip_longest(self.bag_sizes, later.bag_sizes, fillvalue=1)))

    def notes(self, name: str) -> list[str]:
        """Return warnings of what was skipped or filled in, for the file of that name."""
        problems = [
            (self.blank, "blank line(s) skipped"),
            (self.trimmed, "line(s) with trimmed tabs read as having empty ids"),
            (self.bad, f"bad row(s) skipped, the first at {self.first_bad}"),
        ]
        return [f"{name}: {count:,} {text}." for count, text in problems if count]


# How rows are encoded, and how they are assigned to splits.

DenseTransform = Literal["log1p", "log_plus_3", "torchrec", "signed_log", "none"]
Decimal = Literal["point", "comma"]
DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)
SEPARATE_MISSING_DENSE = -1.0  # Only `signed_log` and `none` can give a negative value too.


@dataclass(frozen=True)
class Columns:
    """What the user has said of a table that is not in Criteo's layout."""

    label: str
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    decimal: Decimal | None = None
    multi_hot: Mapping[str, str | None] | None = None  # each such column's separator

    def to_json(self) -> dict[str, Any]:
        """Return the fields, but `multi_hot` only if it is set, which keeps the fingerprints of other stores."""
        return {name: value for name, value in asdict(self).items() if value or name != "multi_hot"}

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.label, *self.dense, *self.categorical


@dataclass(frozen=True)
class Encoding:
    """The settings that, with the vocabulary, encode new rows the same way as the training rows."""

    dense_transform: DenseTransform | None  # None keeps the dense values as they are
    separate_missing: bool
    id_modulus: int | None
    remap: bool
    columns: Columns | None = None
    against_guess: bool = False  # whether Criteo's files are transformed though they seem so already, or the reverse

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Encoding":
        if (named := saved.get("columns")) is None:
            return cls(**saved)
        columns = Columns(**{**named, "dense": tuple(named["dense"]), "categorical": tuple(named["categorical"])})
        return cls(**{**saved, "columns": columns})

    def to_json(self) -> dict[str, Any]:
        """Return the fields but for unset optional ones, which would change the fingerprints of released stores."""
        fields = asdict(self) | {"columns": self.columns and self.columns.to_json()}
        return {name: value for name, value in fields.items() if value or name not in ("columns", "against_guess")}

    @property
    def n_dense(self) -> int:
        return len(self.columns.dense) if self.columns else N_DENSE

    @property
    def n_ids(self) -> int:
        return len(self.columns.categorical) if self.columns else N_IDS

    def dense_shift(self, day_minimum: int) -> int:
        """Return `shift` such that the dense transform, if it has that form, is log(max(x + shift, 1))."""
        return {"log_plus_3": 3, "torchrec": 2 - day_minimum}.get(self.dense_transform or "", 1)


@dataclass(frozen=True)
class Settings:
    encoding: Encoding
    thresholds: tuple[int, ...]
    split: Sequence[float] | None
    shuffle_seed: int | None  # None for no shuffle
    like_torchrec: bool
    limit: int | None
    files_per_day: tuple[int, ...]
    is_declared: bool = False  # whether `split` counts the days that the data declares for each split


class Plan:
    """Assigns the rows of the concatenated files to splits. A day is one file, or several parts."""

    def __init__(self, file_rows: Sequence[int], settings: Settings) -> None:
        self._file_starts = [0, *accumulate(file_rows)]
        first_files = [0, *accumulate(settings.files_per_day)]
        self.days = [range(*ends) for ends in pairwise(first_files)]  # the files of each
        bounds = _split_bounds([self._file_starts[file] for file in first_files], settings)
        self.sizes = {split: stop - start for split, (start, stop) in zip(SPLITS, pairwise(bounds), strict=True)}
        self.holds_out = settings.is_declared and not self.sizes["val"] and self.sizes["train"] > 1
        if self.holds_out:
            bounds[1] -= n_held_out(self.sizes["train"])
        self.rows = {
            split: range(*ends)[: settings.limit] for split, ends in zip(SPLITS, pairwise(bounds), strict=True)
        }
        self.fitted = SPLITS if settings.like_torchrec else SPLITS[:1]  # the splits whose ids are counted

    def day_minima(self, tallies: Sequence[Tally]) -> list[int]:
        """Return, for each file, the smallest dense value of its day."""
        minima = [min(tallies[file].minimum for file in day) for day in self.days]
        return [minimum for minimum, day in zip(minima, self.days, strict=True) for _ in day]

    def pieces(self, split: str) -> Iterator[tuple[int, range]]:
        """Yield (file index, rows of that file) for each file that contributes to the split."""
        rows = self.rows[split]
        for file, (start, stop) in enumerate(pairwise(self._file_starts)):
            if piece := range(max(rows.start, start) - start, min(rows.stop, stop) - start):
                yield file, piece


def check_split(split: Sequence[float] | None, n_days: int) -> None:
    if split is not None and not are_fractions(split) and sum(split) != n_days:
        raise InputError(f"dataset.split is {list(split)}: fractions must add up to 1, and days to the {n_days} found.")


def are_fractions(split: Sequence[float]) -> bool:
    return abs(sum(split) - 1) < 1e-6


def _split_bounds(day_starts: list[int], settings: Settings) -> list[int]:
    total, split = day_starts[-1], settings.split
    if split is None and len(day_starts) > 2:  # The last day is halved, as in published results.
        return [0, day_starts[-2], (day_starts[-2] + total + 1) // 2, total]
    train, val, _ = split = split or DEFAULT_FRACTIONS
    if are_fractions(split) and not settings.is_declared:
        return [0, round(total * train), round(total * (train + val)) if split[2] else total, total]
    return [0, day_starts[int(train)], day_starts[int(train + val)], total]


# Checking the dataset's arguments.


def checked_columns(
    label: Any, dense: Any, categorical: Any, decimal: Decimal | None, multi_hot: Any
) -> Columns | None:
    """Return None unless there is a label and a feature."""
    check_choice("decimal", decimal or "point", get_args(Decimal))
    for key, names in {"dense": dense, "categorical": categorical}.items():
        if isinstance(names, str) or any(type(name) not in (str, int) for name in names or ()):
            raise ArgumentError(f"{key} must be a list of names, such as [price,age]; not {names}.")
    is_valid = isinstance(multi_hot, Mapping) and all(x is None or (x and type(x) is str) for x in multi_hot.values())
    if multi_hot is not None and not is_valid:
        raise ArgumentError(
            f"multi_hot must give each column its separator, or null for a Parquet list, as in "
            f"\"dataset.multi_hot={{tags: '|', history: null}}\"; not {multi_hot}."
        )
    if label is None or not (dense or categorical or multi_hot):
        if (decimal or multi_hot) and label is None:
            key = "decimal" if decimal else "multi_hot"
            raise ArgumentError(f"{key} is for tables that are read by name. Set dataset.label and the columns too.")
        return None
    separators, ids = {str(name): x for name, x in (multi_hot or {}).items()}, list(map(str, categorical or ()))
    ids += [name for name in separators if name not in ids]
    columns = Columns(str(label), tuple(map(str, dense or ())), tuple(ids), decimal, separators or None)
    name, count = Counter(columns.names).most_common(1)[0]
    if count > 1:
        key = "categorical" if name in columns.categorical else "dense"
        raise ArgumentError(f"{key} repeats {name}. Name each column once, as the label, as dense or as categorical.")
    return columns


def refuse_for_tables(*, id_modulus: int | None, remap: bool, compat: str | None, dense_transform: str | None) -> None:
    if id_modulus or not remap:
        raise ArgumentError(
            f"{'id_modulus' if id_modulus else 'remap'} is for Criteo's 32-bit ids. The ids of a table that is read by "
            "name are always remapped, and dataset.frequency_threshold keeps the embedding tables small."
        )
    if "torchrec" in (compat, dense_transform):
        key = "compat" if compat else "dense_transform"
        raise ArgumentError(f"{key} cannot be torchrec with dataset.label: torchrec reads only Criteo's own layout.")


def checked_thresholds(given: int | Sequence[int], n_ids: int) -> tuple[int, ...]:
    values = (given,) * n_ids if isinstance(given, int) else tuple(given)
    if len(values) != n_ids or any(type(value) is not int or not 0 <= value < 2**32 for value in values):
        raise ArgumentError(f"frequency_threshold must be a whole number from 0, or {n_ids} of them; not {given}.")
    return values


def checked_split(split: Sequence[float] | None) -> list[float] | None:
    if split is None:
        return None
    is_valid = len(split) == 3 and all(isinstance(part, int | float) and part >= 0 for part in split) and split[0] > 0
    if not is_valid or not (are_fractions(split) or all(isinstance(part, int) for part in split)):
        raise ArgumentError(
            f"split must be three fractions that add up to 1, or three numbers of days, for training (above 0), "
            f"validation and test; not {list(split)}."
        )
    return [float(part) for part in split] if are_fractions(split) else list(split)
