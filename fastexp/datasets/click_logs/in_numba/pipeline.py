"""Building the store from spools: count the ids, encode the rows, and optionally shuffle them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from fastexp.datasets.click_logs.in_numba.by_column import Remapping, spool_apart
from fastexp.datasets.click_logs.in_numba.encoder import apply_modulus, are_missing, encode, encode_dense
from fastexp.datasets.click_logs.in_numba.parser import count, parse_chunk
from fastexp.datasets.click_logs.in_numba.shuffle import shuffle
from fastexp.datasets.click_logs.in_numba.spool import Spool, SpoolPiece, read_ids, spool_all
from fastexp.datasets.click_logs.output import ColumnVocabulary, Output
from fastexp.datasets.click_logs.settings import N_FIELDS, STANDARD_NAMES, Encoding, Leniency, Rows, Settings
from fastexp.datasets.click_logs.sources import CRITEO, Source
from fastexp.datasets.parallel import Workers, batched, map_with_progress, ordered_map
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


@dataclass(frozen=True)
class Pipeline:
    """`threads` put the rows together and write them. `workers` parse and count, and are those threads or a cluster."""

    leniency: Leniency
    digests: Digests
    threads: int
    workers: Workers

    def spool(self, sources: Sequence[Source], folder: Path, interners: Sequence[Interner] = ()) -> list[Spool]:
        if isinstance(self.workers, int):
            return spool_all(sources, self.leniency, folder, self.digests, self.threads, interners)
        return spool_apart(sources, self.leniency, folder, self.digests, self.workers)

    def prepare(
        self, output: Output, sources: Sequence[Source], spools: Sequence[Spool], settings: Settings, scratch: Path
    ) -> dict[str, int]:
        """Tables have no `spools` yet. Theirs hold codes, which depend on timing and so never reach a store."""
        with TemporaryDirectory(dir=scratch) as folder, ThreadPoolExecutor(self.threads) as pool:
            interners = []
            if settings.encoding.columns:
                n_interners = settings.encoding.n_ids if isinstance(self.workers, int) else 0
                interners = [Interner(pa.array([""])) for _ in range(n_interners)]  # The missing id has code 0.
                spools = self.spool(sources, Path(folder), interners)
            tallies = [spool.tally for spool in spools]
            plan = output.plan(tallies)
            day_minima = plan.day_minima(tallies)
            pieces, minima, numbers = list[SpoolPiece](), list[int](), dict[str, range]()
            for split in SPLITS:
                first = len(pieces)
                for file, rows in plan.pieces(split):
                    pieces += spools[file].pieces(rows)
                    minima += [day_minima[file]] * (len(pieces) - len(minima))
                numbers[split] = range(first, len(pieces))
            remapping = Remapping(
                pieces, numbers[plan.fitted[-1]].stop, settings.encoding, output.bag_sizes, Path(folder)
            )
            vocabulary, rows_of = self._count(remapping, settings.thresholds)

            n_rows, ahead = sum(map(len, plan.rows.values())), CALLS_PER_BLOCK * self.threads
            with progress("Writing rows", n_rows) as advance, in_background(pool, ahead) as run:
                for split in SPLITS:
                    blocks = ordered_map(pool, lambda k: rows_of(k, minima[k]), numbers[split], self.threads + 1)
                    if split == "train" and settings.shuffle_seed is not None and numbers[split]:
                        order = settings.shuffle_seed, settings.like_torchrec
                        advance(0, "shuffling")
                        blocks = shuffle(blocks, len(plan.rows[split]), *order, scratch, pool, self.threads)
                    for block in blocks:
                        output.append(split, block, run)
                        advance(len(block.labels), "")
        for k, interner in enumerate(interners):
            vocabulary[k] = vocabulary[k]._replace(ids=interner.strings(vocabulary[k].ids))
        return output.finish(sources, tallies, plan, vocabulary)

    def _count(
        self, job: Remapping, thresholds: Sequence[int]
    ) -> tuple[list[ColumnVocabulary], Callable[[int, int], Rows]]:
        """Return the vocabulary, and a function that encodes a piece, given its number and its day's minimum."""
        encoding, title = job.encoding, "Counting ids, columns"
        if encoding.columns and not isinstance(self.workers, int):
            task = partial(job.remap, _count_column, thresholds)
            vocabulary = list(map_with_progress(title, task, range(encoding.n_ids), self.workers))
            return vocabulary if encoding.remap else [], job.rows

        # This process needs the vocabulary for the store anyway, and looking ids up here saves writing them twice.
        count = partial(_count_column, job.pieces[: job.n_fitted], thresholds, encoding)
        vocabulary = list(map_with_progress(title, count, range(encoding.n_ids * encoding.remap), self.workers))
        shared = IdVocabulary([column.ids for column in vocabulary])
        return vocabulary, lambda k, minimum: encode(job.pieces[k].read(), encoding, shared, minimum, job.bag_sizes)


def _count_column(
    pieces: Iterable[SpoolPiece], thresholds: Sequence[int], encoding: Encoding, column: int
) -> ColumnVocabulary:
    counts = Counts()
    for _, of_spool in groupby(pieces, lambda piece: piece.spool.path):
        for some in batched(of_spool, PIECES_AT_ONCE):
            if some[0].shape.bag_sizes or some[0].codes is not None:
                counts.add(np.concatenate([piece.read_slots(column, encoding).keys() for piece in some]))
                continue
            keys = apply_modulus(read_ids(some, column), encoding)
            if encoding.separate_missing:
                keys = keys[~are_missing(keys, read_ids(some, encoding.n_ids), column, encoding)]
            counts.add(keys)
    return ColumnVocabulary(*counts.take_frequent(thresholds[column]), counts.n_distinct)


def compile_kernels(*, with_shuffle: bool, for_tables: bool) -> None:
    """Compile the kernels on one dummy row, so that the store's recorded build time excludes compilation."""
    line = np.frombuffer(b"0" + b"\t" * (N_FIELDS - 1) + b"\n", np.uint8).copy()
    source = Source(
        "", (), Table(Path(), "text", STANDARD_NAMES, "\t"), CRITEO, tuple(range(N_FIELDS)), is_criteos=True
    )
    raw, _ = parse_chunk(Chunk(line, 1, count(line, NEWLINE)), source, Leniency())
    Counts().add(raw.ids[0])
    rows = encode(raw, Encoding("log1p", False, None, True), IdVocabulary(list(raw.ids)), 0)
    if for_tables:
        Interner().add_ids(pa.array(["a"]), "")
        encode_dense(rows.dense, Encoding(None, False, None, False), 0)
    if with_shuffle:
        with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            list(shuffle([rows], 1, 0, False, Path(folder), pool, 1))
