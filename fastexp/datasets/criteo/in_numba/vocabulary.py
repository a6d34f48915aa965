"""Counting one column's ids."""

from collections.abc import Iterable

import numpy as np

from fastexp.datasets.criteo.in_numba import tables
from fastexp.datasets.criteo.in_numba.encoder import apply_modulus
from fastexp.datasets.criteo.in_numba.spool import Piece
from fastexp.datasets.criteo.in_numba.tables import Words
from fastexp.datasets.criteo.output import ColumnVocabulary
from fastexp.datasets.criteo.rows import N_IDS
from fastexp.datasets.criteo.settings import Encoding

MAX_LOAD = 0.7


def fit_column(pieces: Iterable[Piece], column: int, threshold: int, encoding: Encoding) -> ColumnVocabulary:
    """Return the ids that occur at least `threshold` times, in order of first appearance."""
    table = np.zeros((1, 2), np.uint32)
    appearances: list[Words] = []
    n_distinct = 0
    for piece in pieces:
        keys = apply_modulus(piece.read_ids(column), encoding)
        if encoding.separate_missing:
            keys = keys[piece.read_ids(N_IDS) & (1 << column) == 0]
        if (capacity := tables.capacity_for(n_distinct + len(keys), MAX_LOAD)) > len(table):
            table, smaller = np.zeros((capacity, 2), np.uint32), table
            tables.insert(table, smaller)
            del smaller
        new_keys = np.empty_like(keys)
        if n_new := tables.count(table, keys, new_keys):
            appearances.append(new_keys[:n_new].copy())
            n_distinct += n_new

    kept = [np.empty((2, 0), np.uint32)]
    for ids in appearances:
        counts = np.empty_like(ids)
        tables.look_up(table, ids, 0, counts)
        kept.append(np.stack([ids, counts])[:, counts >= threshold])
    del table, appearances
    ids, counts = np.concatenate(kept, axis=1)
    return ColumnVocabulary(ids, counts, n_distinct)
