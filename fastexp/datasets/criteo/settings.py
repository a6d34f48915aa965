"""How rows are encoded, and how they are assigned to splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

from fastexp.datasets.criteo.rows import N_DENSE, N_IDS, Tally
from fastexp.datasets.splits import SPLITS, n_held_out
from fastexp.support.errors import InputError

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
        columns = Columns(named["label"], tuple(named["dense"]), tuple(named["categorical"]), named["decimal"])
        return cls(**{**saved, "columns": columns})

    def to_json(self) -> dict[str, Any]:
        """Without the optional fields that are unset, which would change the fingerprints of released stores."""
        return {
            name: value for name, value in asdict(self).items() if value or name not in ("columns", "against_guess")
        }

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
