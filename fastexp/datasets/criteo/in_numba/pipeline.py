"""Building the store from spools: count the ids, encode the rows, and optionally shuffle them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fastexp.datasets.criteo.in_numba import tables
from fastexp.datasets.criteo.in_numba.encoder import Encoder
from fastexp.datasets.criteo.in_numba.parser import parse_chunk
from fastexp.datasets.criteo.in_numba.shuffle import shuffle
from fastexp.datasets.criteo.in_numba.spool import Piece, Spool
from fastexp.datasets.criteo.in_numba.vocabulary import fit_column
from fastexp.datasets.criteo.inputs.chunks import Chunk
from fastexp.datasets.criteo.inputs.columns import STANDARD_NAMES
from fastexp.datasets.criteo.inputs.sources import Source
from fastexp.datasets.criteo.inputs.text import TextLayout
from fastexp.datasets.criteo.output import ColumnVocabulary, Output
from fastexp.datasets.criteo.rows import N_FIELDS, N_IDS, Leniency, Rows
from fastexp.datasets.criteo.settings import Encoding, Plan, Settings
from fastexp.datasets.parallel import ordered_map
from fastexp.datasets.splits import SPLITS
from fastexp.storage.background import in_background
from fastexp.support.terminal import progress

CALLS_PER_BLOCK = 4


def prepare(
    output: Output, sources: Sequence[Source], spools: Sequence[Spool], settings: Settings, scratch: Path, threads: int
) -> dict[str, int]:
    plan = Plan([spool.tally.rows for spool in spools], settings)
    pieces = {s: [piece for file, rows in plan.pieces(s) for piece in spools[file].pieces(rows)] for s in SPLITS}
    fitted = [piece for split in plan.fitted for piece in pieces[split]]

    def fit(column: int) -> ColumnVocabulary:
        return fit_column(fitted, column, settings.thresholds[column], settings.encoding)

    def encode(piece: Piece) -> Rows:
        return encoder.encode(piece.read(), piece.spool.tally.minimum)

    with ThreadPoolExecutor(threads) as pool:
        vocabulary = []
        with progress("Counting ids, columns", N_IDS) as advance:
            for column in pool.map(fit, range(N_IDS) if settings.encoding.remap else []):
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
    return output.finish(sources, [spool.tally for spool in spools], plan, vocabulary)


def compile_kernels(*, with_shuffle: bool) -> None:
    """Compile the kernels on one dummy row, so that the store's recorded build time excludes compilation."""
    line = np.frombuffer(b"0" + b"\t" * (N_FIELDS - 1) + b"\n", np.uint8).copy()
    raw = parse_chunk(Chunk(line), TextLayout(b"\t", tuple(range(N_FIELDS)), STANDARD_NAMES), Leniency())[1]
    tables.count(np.zeros((2, 2), np.uint32), raw.ids[0], raw.ids[1])
    rows = Encoder(Encoding("log1p", False, None, True), list(raw.ids)).encode(raw, 0)
    if with_shuffle:
        with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            list(shuffle([rows], 1, 0, False, Path(folder), pool, 1))
