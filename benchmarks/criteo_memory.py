"""Peak memory of preparing, shuffling and training, as the rows grow and as the vocabulary does."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.criteo_data import REAL_ROWS, write_days
from benchmarks.harness import target
from fastexp.support.machine import describe_machine

N_DAYS, IDS_PER_COLUMN = 4, 2000


def run(command: str, data: Path, *overrides: str) -> dict[str, Any]:
    """The result of a real command, with an empty cache."""
    with TemporaryDirectory(dir=data.parent) as scratch:
        paths = [f"dataset.path='{data}'", f"cache_dir='{scratch}'", f"hydra.run.dir='{scratch}/run'"]
        line = [sys.executable, "-m", f"fastexp.{command}", "dataset=criteo", *paths, *overrides]
        subprocess.run(line, check=True, capture_output=True)
        return dict(json.loads(Path(scratch, "run/result.json").read_text()))


def peaks(data: Path) -> dict[str, float]:
    trained = run("train", data, "sampler.batch_size=2048")
    shuffled = run("prepare", data, "dataset.shuffle=true")
    stages = {"preparing": trained["prepare"], "shuffling": shuffled["prepare"], "training": trained}
    return {stage: result["peak_rss_mb"] for stage, result in stages.items()}


def bytes_per_id(data: Path, threshold: int, n_rows: int = 300_000) -> float:
    """From two files of equal size, in one of which every id is distinct."""
    used = []
    for n_ids in (100, n_rows):
        if not (path := data / f"distinct_{n_ids}").exists():
            ids = (np.arange(n_rows) % n_ids * 2654435761 % 2**32).tolist()
            path.write_text("".join("0" + "\t" * 13 + f"\t{raw:08x}" * 26 + "\n" for raw in ids))
        result = run("prepare", path, "dataset.split=[1,0,0]", f"dataset.frequency_threshold={threshold}")
        used.append(result["prepare"]["peak_rss_mb"])
    return float(used[1] - used[0]) * 2**20 / (26 * n_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/benchmark"), help="where the made-up days are kept")
    parser.add_argument("--rows", type=int, default=200_000, help="of the smaller set")
    arguments = parser.parse_args()
    sizes = arguments.rows, 10 * arguments.rows
    folders = [
        write_days(arguments.data / f"{n}", REAL_ROWS, N_DAYS, n // N_DAYS, IDS_PER_COLUMN)[0].parent for n in sizes
    ]
    run("train", folders[0], "trainer.max_steps=2", "dataset.shuffle=true")  # Compiling takes memory too, once.
    small, large = map(peaks, folders)
    print(f"{describe_machine()}\n\nPeak MiB at {sizes[0]:,} and {sizes[1]:,} rows")
    met = [target(f"{s}, {small[s]:.0f} and {large[s]:.0f}", large[s] / small[s], at_most=1.2) for s in small]
    kept, dropped = (bytes_per_id(arguments.data, threshold) for threshold in (1, 2))
    print(f"Bytes per distinct id, spread over all columns: {kept:.0f} if it is kept, {dropped:.1f} if it is too rare")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
