"""Counting one column's ids."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from fastexp.datasets.criteo.in_numba import tables
from fastexp.datasets.criteo.in_numba.encoder import apply_modulus, are_missing
from fastexp.datasets.criteo.in_numba.spool import Piece, read_ids
from fastexp.datasets.criteo.in_numba.tables import Words
from fastexp.datasets.criteo.output import ColumnVocabulary
from fastexp.datasets.criteo.settings import Encoding
from fastexp.datasets.parallel import batched

MAX_LOAD = 0.7
AT_ONCE = 4
"""Pieces for each call of a kernel. The Python between calls holds the GIL, and so does not scale with the cores."""


def fit_column(pieces: Iterable[Piece], column: int, threshold: int, encoding: Encoding) -> ColumnVocabulary:
    """Return the ids that occur at least `threshold` times, in order of first appearance."""
    table = np.zeros((1, 2), np.uint32)
    appearances: list[Words] = []
    n_distinct = 0
    for some in (run for _, own in groupby(pieces, lambda piece: piece.spool.path) for run in batched(own, AT_ONCE)):
        keys = apply_modulus(read_ids(some, column), encoding)
        if encoding.separate_missing:
            keys = keys[~are_missing(keys, read_ids(some, encoding.n_ids), column, encoding)]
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
