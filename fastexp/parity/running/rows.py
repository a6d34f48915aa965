"""Comparing sparse gradients by the rows that a call touches, so that a large table's is never made dense."""

import re
from typing import Any

import torch
from torch import Tensor

from fastexp.parity.difference import Difference
from fastexp.parity.values import Values


class Rows:
    """For each value that is sparse by rows on either side, the rows that either has."""

    def __init__(self, expected: Values, found: Values) -> None:
        self._rows = {}
        for place, own in expected.items():
            pair: list[Any] = [
                x for x in (own, found.get(place)) if _has_sparse_rows(x) or getattr(x, "layout", 0) == torch.strided
            ]
            if len(pair) == 2 and pair[0].shape == pair[1].shape and any(map(_has_sparse_rows, pair)):
                self._rows[place] = torch.cat([_touched(x).to(own.device) for x in pair]).unique()

    def compact(self, values: Values) -> Values:
        return values | {place: _taken(values[place], rows) for place, rows in self._rows.items() if place in values}

    def renumbered(self, difference: Difference) -> Difference:
        """With the rows' numbers in the whole table."""
        place = next((place for place in self._rows if place == (difference.role, difference.path)), None)
        if place is None or not difference.index:
            return difference
        rows = self._rows[place].tolist()

        def renumber(text: str) -> str:
            return re.sub(rf"(?<={re.escape(place.path)}\[)\d+", lambda match: str(rows[int(match[0])]), text)

        other = difference.renumbered(renumber)
        other.index = (rows[difference.index[0]], *difference.index[1:])
        return other


def _has_sparse_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse and value.sparse_dim() == 1


def _touched(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        return tensor._indices()[0]
    return (tensor.flatten(1).any(1) if tensor.ndim > 1 else tensor).nonzero()[:, 0]


def _taken(tensor: Tensor, rows: Tensor) -> Tensor:
    rows = rows.to(tensor.device)
    if not tensor.is_sparse:
        return tensor[rows]
    indices, values = tensor._indices()[0], tensor._values()
    is_kept = torch.isin(indices, rows)  # A rerun in other arithmetic may touch others.
    places = torch.searchsorted(rows, indices[is_kept])
    return values.new_zeros(len(rows), *tensor.shape[1:]).index_add_(0, places, values[is_kept])
