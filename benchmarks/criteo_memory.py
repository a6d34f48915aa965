"""Peak memory of preparing, shuffling and training, as the rows grow and as the vocabulary does."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.criteo_data import MADE_UP_DAYS, as_table, write_days
from benchmarks.criteo_peers import DENSE, IDS
from benchmarks.harness import run_command
from benchmarks.scorecard import Scorecard, main

N_DAYS, IDS_PER_COLUMN, FEW_ROWS, MANY_ROWS = 4, 2000, 200_000, 2_000_000


def with_empty_cache(command: str, data: Path, *overrides: str) -> dict[str, Any]:
    with TemporaryDirectory(dir=data.parent) as scratch:
        paths = {"dataset__path": data, "cache_dir": Path(scratch)}
        return run_command(command, Path(scratch, "run"), "dataset=criteo", *overrides, **paths)


def peaks(data: Path) -> dict[str, float]:
    trained = with_empty_cache("train", data, "sampler.batch_size=2048")
    shuffled = with_empty_cache("prepare", data, "dataset.shuffle=true")
    stages = {"preparing": trained["prepare"], "shuffling": shuffled["prepare"], "training": trained}
    return {stage: result["peak_rss_mb"] for stage, result in stages.items()}


def bytes_per_id(data: Path, threshold: int, n_rows: int = 300_000) -> float:
    """From two files of equal size, in one of which every id is distinct."""
    used = []
    for n_ids in (100, n_rows):
        if not (path := data / f"distinct_{n_ids}").exists():
            ids = (np.arange(n_rows) % n_ids * 2654435761 % 2**32).tolist()
            path.write_text("".join("0" + "\t" * 13 + f"\t{raw:08x}" * 26 + "\n" for raw in ids))
        result = with_empty_cache("prepare", path, "dataset.split=[1,0,0]", f"dataset.frequency_threshold={threshold}")
        used.append(result["prepare"]["peak_rss_mb"])
    return float(used[1] - used[0]) * 2**20 / (26 * n_rows)


def run(card: Scorecard) -> None:
    folders = [
        write_days(MADE_UP_DAYS / f"{n}", N_DAYS, n // N_DAYS, IDS_PER_COLUMN)[0].parent for n in (FEW_ROWS, MANY_ROWS)
    ]
    with_empty_cache(
        "train", folders[0], "trainer.max_steps=2", "dataset.shuffle=true"
    )  # Compiling takes memory, once.
    few, many = map(peaks, folders)
    for stage in few:
        card.memory(f"{stage.capitalize()} {MANY_ROWS:,} rows", many[stage], "a tenth of them", few[stage], at_most=1.2)
    keys = "dataset.label=label", f"dataset.dense=[{','.join(DENSE)}]", f"dataset.categorical=[{','.join(IDS)}]"
    tables = [as_table(sorted(folder.glob("day_*")), folder.with_suffix(".table"))[0].parent for folder in folders]
    _, small, large = (
        with_empty_cache("prepare", table, *keys)["prepare"]["peak_rss_mb"] for table in tables[:1] + tables
    )
    card.memory(f"Preparing {MANY_ROWS:,} rows with string ids", large, "a tenth of them", small, at_most=1.2)
    card.figure("Each distinct id that is kept", bytes_per_id(MADE_UP_DAYS, threshold=1), " bytes")


if __name__ == "__main__":
    main(run)
