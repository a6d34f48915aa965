"""What fairseq-preprocess writes: a dictionary for each language, and an index and token ids for each side."""

import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.formats.text import read_lines
from fastexp.support.errors import InputError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
UNKNOWN_PIECE = "<unk>"
SPECIALS = ("", "", "", UNKNOWN_PIECE)  # <s>, <pad> and </s> are dropped.
SENTENCES_PER_BLOCK = 4096
MAX_SENTENCE_TOKENS = 1 << 16


class BinarySide(NamedTuple):
    offsets: Path
    tokens: Path
    dictionary: Path


def read_dictionary(path: Path) -> list[str]:
    pieces = []
    for number, line in enumerate(read_lines(path, strip=False), 1):
        if entry := re.fullmatch(r"(.+)[ \t]\d+( #fairseq:overwrite)?\s*", line):
            pieces.append(entry[1])
        elif line.strip():
            raise InputError(f"{path}, line {number}: a line of a dictionary must be a token and its count.")
    return pieces


def read_data_bin(source: BinarySide, target: BinarySide) -> Iterator[tuple[str, str]]:
    """Return the sentence pairs as subwords separated by spaces."""
    (source_dtype, source_sizes), (target_dtype, target_sizes) = map(_read_index, (source, target))
    if len(source_sizes) != len(target_sizes):
        raise unequal_counts(source.offsets, target.offsets, len(source_sizes), len(target_sizes))
    return zip(
        _sentences(source, source_dtype, source_sizes), _sentences(target, target_dtype, target_sizes), strict=True
    )


def unequal_counts(source: Path, target: Path, n_sources: int, n_targets: int) -> InputError:
    return InputError(
        f"{source} has {n_sources:,} lines, but {target} has {n_targets:,}. "
        "Each line of one must translate the same line of the other, blank lines included."
    )


def _read_index(side: BinarySide) -> tuple[str, NDArray[np.int32]]:
    with side.offsets.open("rb") as file:
        magic, version, code, count = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\xff"))
        if magic != MAGIC or version != 1 or code not in DTYPES:
            raise InputError(f"{side.offsets} is not a fairseq index in the format of --dataset-impl mmap.")
        if side.offsets.stat().st_size < HEADER.size + 12 * count:
            raise InputError(f"{side.offsets} is cut short: it should list {count:,} sentences.")
        sizes, starts = np.fromfile(file, "<i4", count), np.fromfile(file, "<i8", count)
    ends = sizes.cumsum(dtype=np.int64) * np.dtype(DTYPES[code]).itemsize
    if (sizes < 0).any() or (starts != np.append(0, ends)[:-1]).any() or ends[-1:].sum() != side.tokens.stat().st_size:
        raise InputError(f"{side.tokens} does not match its index, so one of them is damaged or cut short.")
    if sizes.max(initial=0) > MAX_SENTENCE_TOKENS:
        raise InputError(
            f"{side.tokens}, sentence {sizes.argmax() + 1}: over the limit of {MAX_SENTENCE_TOKENS:,} tokens."
        )
    return DTYPES[code], sizes


def _sentences(side: BinarySide, dtype: str, sizes: NDArray[np.int32]) -> Iterator[str]:
    known = np.array([*SPECIALS, *read_dictionary(side.dictionary)], object)
    with side.tokens.open("rb") as file:
        for first in range(0, len(sizes), SENTENCES_PER_BLOCK):
            ends = sizes[first : first + SENTENCES_PER_BLOCK].cumsum()
            ids = np.fromfile(file, dtype, ends[-1])
            if len(outside := np.flatnonzero((ids < 0) | (ids >= len(known)))):
                raise InputError(
                    f"{side.tokens}, sentence {first + ends.searchsorted(outside[0], 'right') + 1}: the id "
                    f"{ids[outside[0]]} is not among the {len(known):,} of {side.dictionary}."
                )
            pieces = known[ids].tolist()
            yield from (" ".join(pieces[start:end]).strip() for start, end in pairwise([0, *ends.tolist()]))
