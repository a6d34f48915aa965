"""How rows are encoded, and how they are assigned to splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from fastexp.datasets.splits import SPLITS
from fastexp.support.errors import InputError

DenseTransform = Literal["log1p", "log_plus_3", "torchrec"]
DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)
SEPARATE_MISSING_DENSE = -1.0  # No transform gives a negative value.


@dataclass(frozen=True)
class Encoding:
    """The settings that, with the vocabulary, encode new rows the same way as the training rows."""

    dense_transform: DenseTransform | None  # None if the files' dense values are already transformed
    separate_missing: bool
    id_modulus: int | None
    remap: bool

    def dense_shift(self, file_minimum: int) -> int:
        """Return `shift` such that the dense transform is log(max(x + shift, 1))."""
        return {"log1p": 1, "log_plus_3": 3, "torchrec": 2 - file_minimum, None: 0}[self.dense_transform]


@dataclass(frozen=True)
class Settings:
    encoding: Encoding
    thresholds: tuple[int, ...]
    split: Sequence[float] | None
    shuffle_seed: int | None  # None for no shuffle
    like_torchrec: bool
    limit: int | None


class Plan:
    """Assigns the rows of the concatenated files to splits."""

    def __init__(self, file_rows: Sequence[int], settings: Settings) -> None:
        self._file_starts = [0, *accumulate(file_rows)]
        bounds = _split_bounds(self._file_starts, settings.split)
        self.rows = {
            split: range(*ends)[: settings.limit] for split, ends in zip(SPLITS, pairwise(bounds), strict=True)
        }
        self.fitted = SPLITS if settings.like_torchrec else SPLITS[:1]  # the splits whose ids are counted

    def pieces(self, split: str) -> Iterator[tuple[int, range]]:
        """Yield (file index, rows of that file) for each file that contributes to the split."""
        rows = self.rows[split]
        for file, (start, stop) in enumerate(pairwise(self._file_starts)):
            if piece := range(max(rows.start, start) - start, min(rows.stop, stop) - start):
                yield file, piece


def check_split(split: Sequence[float] | None, n_files: int) -> None:
    if split is not None and not are_fractions(split) and sum(split) != n_files:
        raise InputError(
            f"dataset.split is {list(split)}: fractions must add up to 1, and days to the {n_files} found."
        )


def are_fractions(split: Sequence[float]) -> bool:
    return abs(sum(split) - 1) < 1e-6


def _split_bounds(file_starts: list[int], split: Sequence[float] | None) -> list[int]:
    total = file_starts[-1]
    if split is None and len(file_starts) > 2:  # The last day is halved, as in published results.
        return [0, file_starts[-2], (file_starts[-2] + total + 1) // 2, total]
    train, val, _ = split = split or DEFAULT_FRACTIONS
    if are_fractions(split):
        return [0, round(total * train), round(total * (train + val)) if split[2] else total, total]
    return [0, file_starts[int(train)], file_starts[int(train + val)], total]
