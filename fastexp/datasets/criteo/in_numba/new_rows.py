"""Encoding a new file as the training rows were, for prediction."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.criteo.in_numba.encoder import Encoder
from fastexp.datasets.criteo.in_numba.parser import parse_text
from fastexp.datasets.criteo.inputs.arrays import ArrayLayout, read_arrays
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.rows import FIRST_INDEX, IGNORED, LABEL, Leniency, RawRows, Rows, Tally
from fastexp.datasets.criteo.settings import Encoding
from fastexp.support.errors import InputError, listing
from fastexp.support.terminal import log

if TYPE_CHECKING:
    from fastexp.datasets.criteo.in_numba.codes import Coder


def encode_file(
    source: Source, encoding: Encoding, vocabulary: NDArray[Any], table_sizes: NDArray[np.int64], tally: Tally
) -> Iterator[Rows]:
    """No bad row is skipped, since the predictions must line up with the input."""
    roles = tuple(IGNORED if role == LABEL else role for role in source.layout.roles)  # Labels may be placeholders.
    source = replace(source, layout=replace(source.layout, roles=roles))
    bounds = [0, *(table_sizes - FIRST_INDEX).cumsum().tolist()]
    if encoding.columns:
        return _encode_table(source, encoding, vocabulary, bounds, tally)
    return _encode_criteo(source, encoding, [vocabulary[a:b] for a, b in pairwise(bounds)], table_sizes, tally)


def _encode_criteo(
    source: Source, encoding: Encoding, vocabulary: Sequence[NDArray[Any]], table_sizes: NDArray[np.int64], tally: Tally
) -> Iterator[Rows]:
    if source.transformed != (encoding.dense_transform is None) and not encoding.against_guess:
        forms = ["raw", "already transformed"]
        raise InputError(
            f"{source.path} has {forms[source.transformed]} dense values, but the model was trained on files "
            f"with {forms[not source.transformed]} ones."
        )
    whole = Tally()
    if encoding.dense_transform == "torchrec":  # This transform needs the file's minimum first.
        for _ in _read(source, whole):
            pass
    encoder, start = Encoder(encoding, vocabulary if encoding.remap else []), 0
    for raw in _read(source, tally):
        rows = encoder.encode(raw, whole.minimum)
        for row, column in np.argwhere(rows.ids >= table_sizes)[:1]:
            raise InputError(
                f"{source.path}, row {start + row + 1}, C{column + 1}: the id {rows.ids[row, column]} is outside the "
                "embedding table. The model was trained with dataset.remap=false and no dataset.id_modulus."
            )
        start += len(rows.labels)
        yield rows


def _encode_table(
    source: Source, encoding: Encoding, vocabulary: NDArray[Any], bounds: Sequence[int], tally: Tally
) -> Iterator[Rows]:
    from fastexp.datasets.criteo.in_numba.codes import Coder  # Criteo's own text needs no Arrow.
    from fastexp.features.ids.interning import ABSENT
    from fastexp.features.ids.strings import unpack

    assert encoding.columns
    ids, coder = unpack(vocabulary), Coder(encoding.n_ids)
    codes = coder.freeze([ids[a:b] for a, b in pairwise(bounds)])
    encoder, has_new, has_known = Encoder(encoding, codes), *np.zeros((2, encoding.n_ids), bool)
    for raw in _read(source, tally, coder):
        has_new |= (raw.ids == ABSENT).any(1)
        has_known |= ((raw.ids != ABSENT) & (raw.ids != 0)).any(1)
        yield encoder.encode(raw, 0)
    if names := [encoding.columns.categorical[k] for k in np.flatnonzero(has_new & ~has_known) if codes[k].any()]:
        log.warning(f"The model knows none of this file's ids in {listing(names)}. Are they spelled as in training?")


def _read(source: Source, tally: Tally, coder: "Coder | None" = None) -> Iterator[RawRows]:
    if isinstance(source.layout, ArrayLayout):
        yield from read_arrays(source.paths, source.layout, Leniency(), tally)
        return
    with ThreadPoolExecutor(1) as pool:
        yield from (coder.parse if coder else parse_text)(source, Leniency(), tally, pool, 2)
