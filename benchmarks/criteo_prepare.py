"""Criteo preparation and shuffling, beside Polars, DuckDB and torchrec. `make bench` installs them."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import criteo_peers as peers
from benchmarks.criteo_data import MADE_UP_DAYS, as_gzip, as_parquet, as_table, write_days
from benchmarks.scorecard import Scorecard, main
from fastexp.datasets import CriteoDataset
from fastexp.datasets.click_logs.in_numba.shuffle import shuffle
from fastexp.datasets.click_logs.in_numba.spool import Spool, _Spooler
from fastexp.datasets.click_logs.settings import Rows
from fastexp.datasets.click_logs.sources import Source
from fastexp.storage.store import Store
from fastexp.storage.writer import StoreWriter
from fastexp.support.machine import usable_cores

N_DAYS, DAY_ROWS, SLICE_ROWS, THRESHOLD = 4, 500_000, 50_000, 3
N_ROWS = N_DAYS * DAY_ROWS
MANY_IDS_DAY_ROWS, ROUNDS = 800_000, 3


def with_fastexp(folder: Path, out: Path, **options: Any) -> CriteoDataset:
    """With an empty cache, and every row for training, so that it does all that the peers do."""
    dataset = CriteoDataset(folder, split=[1, 0, 0], frequency_threshold=THRESHOLD, cache_dir=out, **options)
    dataset.prepare()
    return dataset


def shuffle_with_fastexp(store: Store, out: Path) -> None:
    """The shuffle alone, from arrays on disk to arrays on disk, as torchrec's is."""

    def blocks() -> Iterator[Rows]:
        arrays = [store[name] for name in Rows._fields]
        for start in range(0, N_ROWS, 1 << 14):
            yield Rows(*(array.read(start, min(start + (1 << 14), N_ROWS)) for array in arrays))

    writer = StoreWriter(out)
    with ThreadPoolExecutor(usable_cores()) as pool:
        arrays = [writer.array(name, store[name].dtype, store[name].shape[1:]) for name in Rows._fields]
        for rows in shuffle(blocks(), N_ROWS, 0, False, out, pool, usable_cores()):
            for array, values in zip(arrays, rows, strict=True):
                array.append(np.asarray(values))
        writer.flush()


def read_bytes(days: list[Path], out: Path) -> None:
    buffer = bytearray(1 << 22)
    for day in days:
        with day.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def timed(calls: dict[str, Callable[[Path], object]], scratch: Path, rounds: int) -> dict[str, list[float]]:
    """Interleaved, each into an empty folder, with nothing of the last one left for the disk to write."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            (out := scratch / "out").mkdir()
            start = time.perf_counter()
            call(out)
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(out)
            os.sync()
    return times


def check_peers_agree(sliced: list[Path], scratch: Path) -> None:
    """This is also everyone's warm-up."""
    (out := scratch / "agreement").mkdir()
    expected = with_fastexp(sliced[0].parent, out).store["ids"].read()
    with_fastexp(sliced[0].parent, out, shuffle=True)
    for peer in (peers.with_polars, peers.with_duckdb):
        peer(sliced, out, THRESHOLD)
        np.testing.assert_array_equal(np.load(out / "ids.npy"), expected)
    peers.with_torchrec(sliced[:1], out, THRESHOLD)
    alone = with_fastexp(sliced[0], out).store["ids"].read()
    np.testing.assert_array_equal(np.load(out / "day_0_sparse_contig_freq.npy"), alone)


def with_kaggles_ids(card: Scorecard, scratch: Path) -> None:
    days = write_days(MADE_UP_DAYS / "full", N_DAYS, DAY_ROWS)
    sliced = write_days(MADE_UP_DAYS / "slice", N_DAYS, SLICE_ROWS)
    check_peers_agree(sliced, scratch)
    prepared = with_fastexp(days[0].parent, scratch / "cache")
    prepared.export(exported := scratch / "exported")
    for part in ("dense", "sparse", "labels"):  # A last day of one row, so that torchrec shuffles all the others.
        np.save(exported / f"day_{N_DAYS}_{part}.npy", np.load(exported / f"day_0_{part}.npy", mmap_mode="r")[:1])
    os.sync()

    calls: dict[str, Callable[[Path], object]] = {
        "fastexp": partial(with_fastexp, days[0].parent),
        "torchrec, on a tenth of the rows": partial(peers.with_torchrec, sliced, threshold=THRESHOLD),
        "Polars": partial(peers.with_polars, days, threshold=THRESHOLD),
        "DuckDB": partial(peers.with_duckdb, days, threshold=THRESHOLD),
        "floor: reading the bytes": partial(read_bytes, days),
        "fastexp, with its shuffle": partial(with_fastexp, days[0].parent, shuffle=True),
        "fastexp's shuffle alone": partial(shuffle_with_fastexp, prepared.store),
        "torchrec's shuffle alone": partial(peers.shuffle_with_torchrec, exported, day_rows=[*[DAY_ROWS] * N_DAYS, 1]),
    }
    ours, torchrec, polars, duckdb, floor, shuffled, our_shuffle, their_shuffle = timed(calls, scratch, ROUNDS).values()
    card.faster(f"Preparing {N_ROWS:,} rows, with {n_distinct(prepared)} ids", ours, "Polars", polars, at_least=4.5)
    card.faster("", ours, "DuckDB", duckdb, at_least=3)
    scaled = [seconds * DAY_ROWS / SLICE_ROWS for seconds in torchrec]
    card.faster("", ours, "torchrec, extrapolated from a tenth of the rows", scaled, at_least=100)
    card.costs("", ours, "reading the bytes", floor)
    card.faster("with `dataset.shuffle=true`", shuffled, "Polars, which does not shuffle", polars)
    card.faster("The shuffle alone, out of core", our_shuffle, "torchrec's, in memory", their_shuffle, at_least=4)


def as_downloaded(card: Scorecard, scratch: Path) -> None:
    plain = write_days(MADE_UP_DAYS / "full", N_DAYS, DAY_ROWS)
    expected = with_fastexp(plain[0].parent, scratch / "cache").store["ids"].read()
    for name, convert in {"gzip": as_gzip, "Parquet": as_parquet}.items():
        days = convert(plain, MADE_UP_DAYS / name)
        peers.with_polars(days, scratch, THRESHOLD)
        np.testing.assert_array_equal(np.load(scratch / "ids.npy"), expected)
        np.testing.assert_array_equal(with_fastexp(days[0].parent, scratch / name).store["ids"].read(), expected)
        calls: dict[str, Callable[[Path], object]] = {
            "fastexp": partial(with_fastexp, days[0].parent),
            "Polars": partial(peers.with_polars, days, threshold=THRESHOLD),
        }
        ours, polars = timed(calls, scratch, ROUNDS).values()
        card.faster(f"The same rows from {name}", ours, "Polars", polars, at_least=3)


def as_other_tables(card: Scorecard, scratch: Path) -> None:
    plain = write_days(MADE_UP_DAYS / "full", N_DAYS, DAY_ROWS)
    expected = with_fastexp(plain[0].parent, scratch / "cache").store["ids"].read()
    for form, long_ids in [("CSV", False), ("CSV", True), ("Parquet", True)]:
        name = f"{form}, with fractions and ids of {'10 to 18' if long_ids else '9'} bytes"
        days = as_table(plain, MADE_UP_DAYS / f"table-{form}-{long_ids}", f".{form.lower()}", long_ids=long_ids)
        keys: dict[str, Any] = {
            "label": "label",
            "dense": peers.DENSE,
            "categorical": peers.IDS,
            "dense_transform": "log1p",
        }
        ours: Callable[[Path], CriteoDataset] = partial(with_fastexp, days[0].parent, **keys)
        rivals = [partial(peers.table_with_polars, days, threshold=THRESHOLD, categorical=x) for x in (False, True)]
        store = ours(scratch / name).store
        np.testing.assert_array_equal(store["ids"].read(), expected)
        for rival in rivals:
            rival(scratch)
            np.testing.assert_array_equal(np.load(scratch / "ids.npy"), expected)
            np.testing.assert_allclose(np.load(scratch / "dense.npy"), store["dense"].read(), rtol=1e-6)
        own, *theirs = timed({"fastexp": ours, "strings": rivals[0], "categories": rivals[1]}, scratch, ROUNDS).values()
        title = f"The same rows, read by name from {name}"
        card.faster(title, own, "Polars, the faster of two ways", min(theirs, key=sum), at_least=1.5)


def serial_share(card: Scorecard, scratch: Path) -> None:
    """The processor time of the main thread, and of one file's reader, against that of all threads."""
    days, readers, make = write_days(MADE_UP_DAYS / "full", N_DAYS, DAY_ROWS), [], _Spooler.find_or_make

    def watched(spooler: _Spooler, source: Source) -> Spool:
        start, spool = time.thread_time(), make(spooler, source)
        readers.append(time.thread_time() - start)
        return spool

    own, every = time.thread_time(), time.process_time()
    with patch.object(_Spooler, "find_or_make", watched):
        with_fastexp(days[0].parent, scratch)
    own, every = time.thread_time() - own, time.process_time() - every
    card.figure(
        f"The serial share of preparing those {N_DAYS} days", 100 * (own + max(readers)) / every, "%", at_most=5
    )
    card.figure("if they were one file", 100 * (own + sum(readers)) / every, "%")


def with_many_ids(card: Scorecard, scratch: Path) -> None:
    """Tables that outgrow every cache."""
    days, found = write_days(MADE_UP_DAYS / "many", N_DAYS, MANY_IDS_DAY_ROWS, n_flat_columns=12), []
    calls: dict[str, Callable[[Path], object]] = {
        "fastexp": lambda out: found.append(n_distinct(with_fastexp(days[0].parent, out))),
        "Polars": partial(peers.with_polars, days, threshold=THRESHOLD),
    }
    ours, polars = timed(calls, scratch, ROUNDS).values()
    card.faster(f"Preparing {N_DAYS * MANY_IDS_DAY_ROWS:,} rows, with {found[0]} ids", ours, "Polars", polars)


def n_distinct(dataset: CriteoDataset) -> str:
    return f"{dataset.store.manifest['origin']['n_distinct']:,} distinct"


def run(card: Scorecard) -> None:
    MADE_UP_DAYS.mkdir(parents=True, exist_ok=True)
    for case in (with_kaggles_ids, as_downloaded, as_other_tables, serial_share, with_many_ids):
        with TemporaryDirectory(dir=MADE_UP_DAYS) as scratch:
            case(card, Path(scratch))


if __name__ == "__main__":
    main(run)
