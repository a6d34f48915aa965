"""Criteo preparation and shuffling, beside Polars, DuckDB and torchrec. `make bench` installs them."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import criteo_peers as peers
from benchmarks.criteo_data import REAL_ROWS, write_days
from benchmarks.harness import median_ratio, spread_ms, target
from fastexp.datasets import CriteoDataset
from fastexp.datasets.criteo.optimized.shuffle import shuffle
from fastexp.datasets.criteo.rows import Rows
from fastexp.storage import Store, StoreWriter
from fastexp.support.machine import describe_machine, usable_cores

N_DAYS, DAY_ROWS, SLICE_ROWS, THRESHOLD = 4, 500_000, 50_000, 3
N_ROWS = N_DAYS * DAY_ROWS


def with_fastexp(folder: Path, out: Path, *, shuffle: bool = False) -> CriteoDataset:
    """With an empty cache, and every row for training, so that it does all that the peers do."""
    dataset = CriteoDataset(folder, split=[1, 0, 0], frequency_threshold=THRESHOLD, shuffle=shuffle, cache_dir=out)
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


def run(data: Path, scratch: Path, rounds: int) -> bool:
    days = write_days(data / "full", REAL_ROWS, N_DAYS, DAY_ROWS)
    sliced = write_days(data / "slice", REAL_ROWS, N_DAYS, SLICE_ROWS)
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
    times = timed(calls, scratch, rounds)
    print(f"{describe_machine()}\n{prepared.prepare().facts[0]}\n\n{N_ROWS:,} rows: median ms (quartiles)")
    for name, values in times.items():
        print(f"  {name:34} {spread_ms(values):>32}")
    ours, torchrec, polars, duckdb, _, _, our_shuffle, their_shuffle = times.values()
    return all(
        [
            target("rate against torchrec", DAY_ROWS / SLICE_ROWS * median_ratio(torchrec, ours), at_least=100),
            target("against the better dataframe", min(median_ratio(t, ours) for t in (polars, duckdb)), at_least=3),
            target("shuffle against torchrec's", median_ratio(their_shuffle, our_shuffle), at_least=4),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/benchmark"), help="where the made-up days are kept")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.data.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=arguments.data) as scratch:
        sys.exit(not run(arguments.data, Path(scratch), arguments.rounds))


if __name__ == "__main__":
    main()
