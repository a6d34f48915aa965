"""Building the store from spools: count the ids, encode the rows, and optionally shuffle them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from fastexp.datasets.click_logs.in_numba.encoder import apply_modulus, are_missing, encode, encode_dense, in_use
from fastexp.datasets.click_logs.in_numba.parser import count, parse_chunk
from fastexp.datasets.click_logs.in_numba.shuffle import shuffle
from fastexp.datasets.click_logs.in_numba.spool import Spool, SpoolPiece, read_ids, spool_all
from fastexp.datasets.click_logs.output import ColumnVocabulary, Output
from fastexp.datasets.click_logs.settings import N_FIELDS, STANDARD_NAMES, Encoding, Leniency, Rows, Settings
from fastexp.datasets.click_logs.sources import CRITEO, Source
from fastexp.datasets.parallel import batched, ordered_map
from fastexp.datasets.splits import SPLITS
from fastexp.features import IdVocabulary
from fastexp.features.ids.counting import Counts
from fastexp.features.ids.interning import Interner
from fastexp.formats.tables import Table
from fastexp.formats.text import NEWLINE, Chunk
from fastexp.storage.digests import Digests
from fastexp.storage.writer import in_background
from fastexp.support.terminal import progress

CALLS_PER_BLOCK = 4
PIECES_AT_ONCE = 4
"""For each call of a kernel. The Python between calls holds the GIL, and so does not scale with the cores."""


def prepare_tables(
    output: Output,
    sources: Sequence[Source],
    settings: Settings,
    leniency: Leniency,
    digests: Digests,
    scratch: Path,
    threads: int,
) -> dict[str, int]:
    # The missing id has code 0. Other codes depend on the timing of threads, and so never reach a store.
    interners = [Interner(pa.array([""])) for _ in range(settings.encoding.n_ids)]
    with TemporaryDirectory(dir=scratch) as folder:
        spools = spool_all(sources, leniency, Path(folder), digests, threads, interners)
        return prepare(output, sources, spools, settings, scratch, threads, interners)


def prepare(
    output: Output,
    sources: Sequence[Source],
    spools: Sequence[Spool],
    settings: Settings,
    scratch: Path,
    threads: int,
    interners: Sequence[Interner] = (),
) -> dict[str, int]:
    # With `interners`, the spools hold the codes that those gave a table's ids.
    tallies, n_ids = [spool.tally for spool in spools], settings.encoding.n_ids
    plan = output.plan(tallies)
    minima = plan.day_minima(tallies)
    pieces = {
        split: [(piece, minima[file]) for file, rows in plan.pieces(split) for piece in spools[file].pieces(rows)]
        for split in SPLITS
    }
    fitted = [piece for split in plan.fitted for piece, _ in pieces[split]]

    def fit(column: int) -> ColumnVocabulary:
        return _count_column(fitted, column, settings.thresholds[column], settings.encoding)

    def encode_piece(job: tuple[SpoolPiece, int]) -> Rows:
        piece, day_minimum = job
        return encode(piece.read(), settings.encoding, remapping, day_minimum, output.bag_sizes)

    with ThreadPoolExecutor(threads) as pool:
        vocabulary = []
        with progress("Counting ids, columns", n_ids) as advance:
            for column in pool.map(fit, range(n_ids) if settings.encoding.remap else []):
                vocabulary.append(column)
                advance(1, "")
        remapping = IdVocabulary([column.ids for column in vocabulary])

        n_rows = sum(map(len, plan.rows.values()))
        with progress("Writing rows", n_rows) as advance, in_background(pool, CALLS_PER_BLOCK * threads) as run:
            for split in SPLITS:
                blocks = ordered_map(pool, encode_piece, pieces[split], threads + 1)
                if split == "train" and settings.shuffle_seed is not None and pieces[split]:
                    order = settings.shuffle_seed, settings.like_torchrec
                    advance(0, "shuffling")
                    blocks = shuffle(blocks, len(plan.rows[split]), *order, scratch, pool, threads)
                for rows in blocks:
                    output.append(split, rows, run)
                    advance(len(rows.labels), "")
    for k, interner in enumerate(interners):
        vocabulary[k] = vocabulary[k]._replace(ids=interner.strings(vocabulary[k].ids))
    return output.finish(sources, tallies, plan, vocabulary)


def _count_column(pieces: Iterable[SpoolPiece], column: int, threshold: int, encoding: Encoding) -> ColumnVocabulary:
    counts = Counts()
    for _, of_spool in groupby(pieces, lambda piece: piece.spool.path):
        for some in batched(of_spool, PIECES_AT_ONCE):
            if some[0].shape.bag_sizes:
                for ids in (piece.read_bags(column) for piece in some):
                    counts.add(apply_modulus(ids[in_use(ids, encoding)], encoding))
                continue
            keys = apply_modulus(read_ids(some, column), encoding)
            if encoding.separate_missing:
                keys = keys[~are_missing(keys, read_ids(some, encoding.n_ids), column, encoding)]
            counts.add(keys)
    return ColumnVocabulary(*counts.take_frequent(threshold), counts.n_distinct)


def compile_kernels(*, with_shuffle: bool, for_tables: bool) -> None:
    """Compile the kernels on one dummy row, so that the store's recorded build time excludes compilation."""
    line = np.frombuffer(b"0" + b"\t" * (N_FIELDS - 1) + b"\n", np.uint8).copy()
    source = Source("", (), Table(Path(), "text", STANDARD_NAMES, "\t"), CRITEO, tuple(range(N_FIELDS)))
    raw, _ = parse_chunk(Chunk(line, 1, count(line, NEWLINE)), source, Leniency())
    Counts().add(raw.ids[0])
    rows = encode(raw, Encoding("log1p", False, None, True), IdVocabulary(list(raw.ids)), 0)
    if for_tables:
        Interner().add_ids(pa.array(["a"]), "")
        encode_dense(rows.dense, Encoding(None, False, None, False), 0)
    if with_shuffle:
        with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            list(shuffle([rows], 1, 0, False, Path(folder), pool, 1))
