"""Building the store from spools: count the ids, encode the rows, and optionally shuffle them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fastexp.datasets.criteo.in_numba import tables
from fastexp.datasets.criteo.in_numba.encoder import Encoder
from fastexp.datasets.criteo.in_numba.parser import parse_chunk
from fastexp.datasets.criteo.in_numba.shuffle import shuffle
from fastexp.datasets.criteo.in_numba.spool import Piece, Spool, spool_all
from fastexp.datasets.criteo.in_numba.vocabulary import fit_column
from fastexp.datasets.criteo.inputs.chunks import Chunk
from fastexp.datasets.criteo.inputs.columns import STANDARD_NAMES
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.text import TextLayout
from fastexp.datasets.criteo.output import ColumnVocabulary, Output
from fastexp.datasets.criteo.rows import N_FIELDS, Leniency, Rows
from fastexp.datasets.criteo.settings import Encoding, Plan, Settings
from fastexp.datasets.parallel import ordered_map
from fastexp.datasets.splits import SPLITS
from fastexp.storage.background import in_background
from fastexp.storage.digests import Digests
from fastexp.support.terminal import progress

CALLS_PER_BLOCK = 4


def prepare_tables(
    output: Output,
    sources: Sequence[Source],
    settings: Settings,
    leniency: Leniency,
    digests: Digests,
    scratch: Path,
    threads: int,
) -> dict[str, int]:
    from fastexp.datasets.criteo.in_numba.codes import Coder  # Criteo's own text needs no Arrow.

    coder = Coder(settings.encoding.n_ids)
    with TemporaryDirectory(dir=scratch) as folder:
        spools = spool_all(sources, leniency, Path(folder), digests, threads, coder)
        return prepare(output, sources, spools, settings, scratch, threads, coder.strings)


def prepare(
    output: Output,
    sources: Sequence[Source],
    spools: Sequence[Spool],
    settings: Settings,
    scratch: Path,
    threads: int,
    spell: Callable[[int, tables.Words], Any] = lambda column, ids: ids,
) -> dict[str, int]:
    """`spell` turns a column's ids, as the spools hold them, into those that the store's vocabulary holds."""
    tallies, n_ids = [spool.tally for spool in spools], settings.encoding.n_ids
    plan = Plan([tally.rows for tally in tallies], settings)
    minima = plan.day_minima(tallies)
    pieces = {
        split: [(piece, minima[file]) for file, rows in plan.pieces(split) for piece in spools[file].pieces(rows)]
        for split in SPLITS
    }
    fitted = [piece for split in plan.fitted for piece, _ in pieces[split]]

    def fit(column: int) -> ColumnVocabulary:
        return fit_column(fitted, column, settings.thresholds[column], settings.encoding)

    def encode(job: tuple[Piece, int]) -> Rows:
        piece, day_minimum = job
        return encoder.encode(piece.read(), day_minimum)

    with ThreadPoolExecutor(threads) as pool:
        vocabulary = []
        with progress("Counting ids, columns", n_ids) as advance:
            for column in pool.map(fit, range(n_ids) if settings.encoding.remap else []):
                vocabulary.append(column)
                advance(1, "")
        encoder = Encoder(settings.encoding, [column.ids for column in vocabulary])

        n_rows = sum(map(len, plan.rows.values()))
        with progress("Writing rows", n_rows) as advance, in_background(pool, CALLS_PER_BLOCK * threads) as run:
            for split in SPLITS:
                blocks = ordered_map(pool, encode, pieces[split], threads + 1)
                if split == "train" and settings.shuffle_seed is not None and pieces[split]:
                    order = settings.shuffle_seed, settings.like_torchrec
                    advance(0, "shuffling")
                    blocks = shuffle(blocks, len(plan.rows[split]), *order, scratch, pool, threads)
                for rows in blocks:
                    output.append(split, rows, run)
                    advance(len(rows.labels), "")
    vocabulary = [column._replace(ids=spell(k, column.ids)) for k, column in enumerate(vocabulary)]
    return output.finish(sources, tallies, plan, vocabulary)


def compile_kernels(*, with_shuffle: bool, for_tables: bool) -> None:
    """Compile the kernels on one dummy row, so that the store's recorded build time excludes compilation."""
    line = np.frombuffer(b"0" + b"\t" * (N_FIELDS - 1) + b"\n", np.uint8).copy()
    raw = parse_chunk(Chunk(line), TextLayout(b"\t", tuple(range(N_FIELDS)), STANDARD_NAMES), Leniency())[1]
    tables.count(np.zeros((2, 2), np.uint32), raw.ids[0], raw.ids[1])
    rows = Encoder(Encoding("log1p", False, None, True), list(raw.ids)).encode(raw, 0)
    if for_tables:
        from fastexp.datasets.criteo.in_numba.codes import Coder

        Coder(1).strings(0, raw.ids[0])
        Encoder(Encoding(None, False, None, False), []).encode(raw._replace(dense=rows.dense), 0)
    if with_shuffle:
        with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            list(shuffle([rows], 1, 0, False, Path(folder), pool, 1))
