"""Refusing columns of a user's table that would give wrong numbers: lists of ids, and copies of the label."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.click_logs.settings import Columns, Rows
from fastexp.datasets.click_logs.sources import Source
from fastexp.support.errors import InputError
from fastexp.support.spelling import holds_several

SAMPLED_ROWS = 20_000
FEWEST_OF_A_LABEL, FEWEST_ROWS_FOR_IDS = 20, 1000


def refuse_lists(source: Source, trusted: Collection[str]) -> None:
    """Refuse a column of lists that is not declared, and one whose first ids plainly hold several ids each."""
    names, separators = source.columns.categorical, source.columns.multi_hot or {}
    places = [place or 0 for place in source.places[len(source.places) - len(names) :]]
    for name, place, cells in zip(names, places, source.table.sample(places), strict=True):
        where = f"{source.path}: the column {name}"
        if name not in separators and source.table.types and "list<" in source.table.types[place]:
            raise InputError(f"{where} holds lists. To sum their embeddings, set 'dataset.multi_hot={{{name}: null}}'.")
        separator = separators.get(name)
        if separator and any(separator in cell for cell in cells):
            continue
        example = None if name in trusted else holds_several(cells)
        if example:
            raise InputError(
                f"{where} holds several ids in a cell, as in {example[:60]!r}. Give their separator, as in "
                f"\"dataset.multi_hot={{{name}: '|'}}\". If a whole cell is one id, set "
                f"'dataset.trusted_columns=[{name}]'."
            )


def refuse_giveaways(sample: Rows, columns: Columns, trusted: Collection[str]) -> None:
    """Refuse a feature that tells the label of every sampled training row. Alone, it would hide no other's worth."""
    is_click = sample.labels == 1
    if min(is_click.sum(), (~is_click).sum()) < FEWEST_OF_A_LABEL:
        return
    features = dict(zip(columns.names[1:], [*sample.dense.T, *sample.ids.T], strict=True))
    varying = {name: values for name, values in features.items() if values.min() < values.max()}
    for name, values in varying.items() if len(varying) > 1 else ():
        if name not in trusted and _tells_apart(values[is_click], values[~is_click]):
            raise InputError(
                f"The column {name} determines the label {columns.label} in all {len(is_click):,} sampled rows, so the "
                f"scores would mean nothing. Leave it out. If it is known before the label is, set "
                f"'dataset.trusted_columns=[{name}]'."
            )


def _tells_apart(a: NDArray[np.generic], b: NDArray[np.generic]) -> bool:
    """Return whether a threshold separates dense values, or the two share no value though their values recur."""
    if a.dtype.kind == "f" and (a.max() < b.min() or b.max() < a.min()):
        return True
    ours, theirs = np.unique(a), np.unique(b)
    if len(ours) + len(theirs) > 2 and len(a) + len(b) < FEWEST_ROWS_FOR_IDS:  # A few users may well be steady.
        return False
    return 4 * len(ours) <= len(a) and 4 * len(theirs) <= len(b) and not len(np.intersect1d(ours, theirs))
