"""Synthetic click logs with the shape of Kaggle's: its column sizes, Zipf-distributed ids, and its missing rates."""

import gzip
import shutil
import sys
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.criteo_peers import DENSE, IDS
from benchmarks.harness import SHARED_DATA

CARDINALITIES = np.array(
    [
        *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
        *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
    ]
)
MISSING_IDS = np.zeros(26)
MISSING_IDS[[2, 3, 11, 15, 20, 23]], MISSING_IDS[5], MISSING_IDS[[18, 19, 24, 25]], MISSING_IDS[21] = (
    0.03,
    0.13,
    0.48,
    0.82,
)
BLOCK_ROWS = 50_000
REAL_ROWS = SHARED_DATA / "criteo/kaggle_train_10k.tsv"
MADE_UP_DAYS = Path("data/benchmark")


def zipf_ranks(generator: np.random.Generator, n_rows: int, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """(n_rows, columns) ranks from 1, with exponent 1.1."""
    uniform = generator.random((n_rows, len(sizes)))
    ranks: NDArray[np.int64] = ((1 + uniform * ((sizes + 1.0) ** -0.1 - 1)) ** -10).astype(np.int64)
    return ranks.clip(1, sizes)


def write_days(folder: Path, n_days: int, n_rows: int, max_ids: int = 2**32, n_flat_columns: int = 0) -> list[Path]:
    """Days that exist are kept. In the largest `n_flat_columns`, all of 2²⁵ ids are equally likely."""
    import pyarrow as pa
    import pyarrow.csv

    if not REAL_ROWS.exists():
        sys.exit(f"The dense values are drawn from the first lines of Kaggle's train.txt. Put those in {REAL_ROWS}.")
    real = np.array([line.split("\t")[1:14] for line in REAL_ROWS.read_text().splitlines()[:1999]])
    flat = np.argsort(-CARDINALITIES)[:n_flat_columns]
    dense = [pa.array([int(x) if x else None for x in column]) for column in real.T]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"day_{day}" for day in range(n_days)]
    for day, path in enumerate(paths):
        if path.exists():
            continue
        generator = np.random.default_rng(day)
        with (partial := folder / ".partial").open("wb") as file:
            for start in range(0, n_rows, BLOCK_ROWS):
                n = min(BLOCK_ROWS, n_rows - start)
                columns = [pa.array((generator.random(n) < 0.25).astype(np.int8))]
                columns += [column.take(generator.integers(len(real), size=n)) for column in dense]
                ranks = zipf_ranks(generator, n, np.minimum(CARDINALITIES, max_ids))
                ranks[:, flat] = generator.integers(1 << 25, size=(n, len(flat)))
                for ids, missing in zip(_scramble(ranks + (np.arange(26) << 25)).T, MISSING_IDS, strict=True):
                    digits = np.frombuffer(ids.astype(">u4").tobytes().hex().encode(), "S8")
                    columns.append(pa.array(digits, pa.string(), mask=generator.random(n) < missing))
                pyarrow.csv.write_csv(pa.table(columns, names=list(map(str, range(40)))), file, options)
        partial.rename(path)
    return paths


def _scramble(values: NDArray[np.int64]) -> NDArray[np.uint32]:
    """A bijection on 32 bits that leaves no pattern for a hash table to profit from."""
    x = values.astype(np.uint32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ x >> 15) * np.uint32(multiplier)
    return (x ^ x >> 16).astype(np.uint32)


def as_table(days: list[Path], folder: Path, suffix: str = ".csv", *, long_ids: bool = True) -> list[Path]:
    """As another company's log: with a header, fractional values, and ids that are strings of 9, or 10 to 18, bytes."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet

    folder.mkdir(exist_ok=True)
    for day in (day for day in days if not (folder / f"{day.name}{suffix}").exists()):
        raw = _read_day(day)
        dense = [pc.multiply(raw[name].cast(pa.float64()), 0.75) for name in DENSE]
        prefixes = cycle(["u-", "item_", "campaign: "] if long_ids else ["u"])
        ids = [pc.binary_join_element_wise(prefix, raw[name], "") for prefix, name in zip(prefixes, IDS, strict=False)]
        table, partial = pa.table([raw["label"], *dense, *ids], names=raw.column_names), folder / ".partial"
        if suffix == ".csv":
            pyarrow.csv.write_csv(table, partial, pyarrow.csv.WriteOptions(quoting_style="none"))
        else:
            pyarrow.parquet.write_table(table, partial)
        partial.rename(folder / f"{day.name}{suffix}")
    return sorted(folder.glob(f"*{suffix}"))


def as_gzip(days: list[Path], folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    for day in (day for day in days if not (folder / f"{day.name}.gz").exists()):
        with day.open("rb") as text, gzip.open(partial := folder / ".partial", "wb", compresslevel=6) as packed:
            shutil.copyfileobj(text, packed)
        partial.rename(folder / f"{day.name}.gz")
    return sorted(folder.glob("*.gz"))


def as_parquet(days: list[Path], folder: Path) -> list[Path]:
    """With Snappy, 32-bit integers and hex strings."""
    import pyarrow.parquet

    folder.mkdir(exist_ok=True)
    for day in (day for day in days if not (folder / f"{day.name}.parquet").exists()):
        pyarrow.parquet.write_table(_read_day(day), partial := folder / ".partial")
        partial.rename(folder / f"{day.name}.parquet")
    return sorted(folder.glob("*.parquet"))


def _read_day(day: Path) -> Any:
    import pyarrow as pa
    import pyarrow.csv

    types = {"label": pa.int32(), **dict.fromkeys(DENSE, pa.int32()), **dict.fromkeys(IDS, pa.string())}
    return pyarrow.csv.read_csv(
        day,
        pyarrow.csv.ReadOptions(column_names=list(types)),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True, null_values=[""]),
    )
