"""Other ways from raw days to arrays on disk: parse, take logs, and number ids by first appearance at a threshold.

Each writes `ids.npy`, or torchrec's own files, into `out`.
"""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np

DENSE, IDS = [f"I{k}" for k in range(1, 14)], [f"C{k}" for k in range(1, 27)]


def with_polars(days: list[Path], out: Path, threshold: int) -> None:
    import polars as pl

    schema = {"label": pl.Int8, **dict.fromkeys(DENSE, pl.Int32), **dict.fromkeys(IDS, pl.String)}
    if days[0].suffix == ".parquet":
        rows = pl.scan_parquet(days)
    else:
        rows = pl.scan_csv(days, separator="\t", has_header=False, schema=schema, quote_char=None)
    table = (
        rows.with_columns(
            pl.col(DENSE).fill_null(0).clip(0).cast(pl.Float32).log1p(),
            pl.col(IDS).str.to_integer(base=16, dtype=pl.UInt32).fill_null(0),
        )
        .collect(engine="streaming")
        .lazy()
    )
    _remap_and_save(table, out, threshold)


def table_with_polars(days: list[Path], out: Path, threshold: int, *, categorical: bool) -> None:
    """For ids that are any strings. Polars may hold them as they are, or as its `Categorical`."""
    import polars as pl

    kind = pl.Categorical if categorical else pl.String
    schema = {"label": pl.Int8, **dict.fromkeys(DENSE, pl.Float32), **dict.fromkeys(IDS, kind)}
    rows = pl.scan_parquet(days).cast(schema) if days[0].suffix == ".parquet" else pl.scan_csv(days, schema=schema)
    ids = pl.col(IDS).to_physical().fill_null(2**32 - 1) if categorical else pl.col(IDS).fill_null("")
    table = rows.with_columns(pl.col(DENSE).fill_null(0).clip(0).log1p(), ids).collect(engine="streaming")
    _remap_and_save(table.lazy(), out, threshold)


def _remap_and_save(table: Any, out: Path, threshold: int) -> None:
    import polars as pl

    columns = []
    for name in IDS:
        kept = table.group_by(name, maintain_order=True).len().filter(pl.col("len") >= threshold)
        joined = table.select(name).join(kept.with_row_index("index", 2), on=name, how="left", maintain_order="left")
        columns.append(joined.select(pl.col("index").fill_null(1).alias(name)))
    np.save(out / "ids.npy", pl.concat(pl.collect_all(columns), how="horizontal").to_numpy(order="c"))
    np.save(out / "dense.npy", table.select(DENSE).collect().to_numpy(order="c"))
    np.save(out / "labels.npy", table.select("label").collect().to_numpy())


def with_duckdb(days: list[Path], out: Path, threshold: int) -> None:
    import duckdb

    types = {"label": "TINYINT", **dict.fromkeys(DENSE, "INTEGER"), **dict.fromkeys(IDS, "VARCHAR")}
    dense = [f"ln(1 + greatest(coalesce({name}, 0), 0))::FLOAT AS {name}" for name in DENSE]
    ids = [f"coalesce(('0x' || {name})::UINTEGER, 0)::UINTEGER AS {name}" for name in IDS]
    with duckdb.connect() as database:
        database.execute(
            f"CREATE TABLE rows AS SELECT label, {', '.join(dense + ids)} FROM read_csv({[str(day) for day in days]}, "
            f"delim='\t', header=false, quote='', auto_detect=false, columns={types})"
        )
        values = database.execute(f"SELECT label, {', '.join(DENSE)} FROM rows").fetchnumpy()
        indices = np.empty((len(IDS), len(values["label"])), np.uint32)
        for column, name in zip(indices, IDS, strict=True):
            found = database.execute(
                f"SELECT rows.rowid AS place, coalesce(number, 1)::UINTEGER AS number FROM rows LEFT JOIN "
                f"(SELECT {name}, row_number() OVER (ORDER BY min(rowid)) + 1 AS number FROM rows GROUP BY {name} "
                f"HAVING count(*) >= {threshold}) USING ({name})"
            ).fetchnumpy()
            column[found["place"]] = found["number"]
    np.save(out / "ids.npy", np.ascontiguousarray(indices.T))
    np.save(out / "dense.npy", np.stack([values[name] for name in DENSE], axis=1))
    np.save(out / "labels.npy", values["label"])


def with_torchrec(days: list[Path], out: Path, threshold: int) -> None:
    from torchrec.datasets.criteo import BinaryCriteoUtils

    with contextlib.redirect_stdout(io.StringIO()):
        for day in days:
            parts = (str(out / f"{day.name}_{part}.npy") for part in ("dense", "sparse", "labels"))
            BinaryCriteoUtils.tsv_to_npys(str(day), *parts)
        BinaryCriteoUtils.sparse_to_contiguous(
            [str(out / f"{day.name}_sparse.npy") for day in days], str(out), threshold
        )


def shuffle_with_torchrec(exported: Path, out: Path, day_rows: list[int]) -> None:
    """It shuffles all days but the last, which it copies."""
    from torchrec.datasets.criteo import BinaryCriteoUtils

    with contextlib.redirect_stdout(io.StringIO()):
        folders = map(str, (exported, exported, out))
        BinaryCriteoUtils.shuffle(*folders, dict(enumerate(day_rows)), days=len(day_rows))
