"""Checking the dataset's arguments."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from fastexp.datasets.criteo.settings import Columns, Decimal, are_fractions
from fastexp.support.errors import ArgumentError, check_choice


def checked_columns(label: Any, dense: Any, categorical: Any, decimal: Decimal | None) -> Columns | None:
    """Return None unless there is a label and a feature."""
    check_choice("decimal", decimal or "point", get_args(Decimal))
    for key, names in {"dense": dense, "categorical": categorical}.items():
        if isinstance(names, str) or any(type(name) not in (str, int) for name in names or ()):
            raise ArgumentError(f"{key} must be a list of names, such as [price,age]; not {names}.")
    if label is None or not (dense or categorical):
        if decimal and label is None:
            raise ArgumentError("decimal is for tables that are read by name. Set dataset.label and the columns too.")
        return None
    columns = Columns(str(label), tuple(map(str, dense or ())), tuple(map(str, categorical or ())), decimal)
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
