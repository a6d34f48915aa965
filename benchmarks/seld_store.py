"""A store of DCASE 2021's size, (7, 1920000, 200): its memory in preparing, loading and training, and reading windows.

It needs 17 GB of disk for a few minutes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import zarr

from benchmarks.harness import in_fresh_process, interleaved_times, median_ratio, spread_ms, target
from fastexp.datasets import SeldDataset
from fastexp.datasets.seld.demo import RATE, make_scene
from fastexp.datasets.seld.readers import DirectReader, InMemoryReader
from fastexp.metrics.seld.events import write_events
from fastexp.storage import Store
from fastexp.support.machine import describe_machine
from fastexp.support.memory import own_peak_rss_mb

WINDOW_FRAMES, CLIP_FRAMES, WINDOWS_A_ROUND = 640, 4800, 20


def write_recordings(folder: Path, n_train: int, minutes: int = 1) -> None:
    """One scene, turned a little further in time in each file, so that no two are equal."""
    audio, events = make_scene(np.random.default_rng(0), "foa", 600 * minutes)
    samples = (audio.T * 32767).astype(np.int16, order="C")
    for k, split in enumerate(["val", *["train"] * n_train]):
        (folder / split).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / split / f"{k}.wav", np.roll(samples, k, 0), RATE)
        write_events(folder / split / f"{k}.csv", events)


def train(scratch: Path, name: str, *overrides: str) -> dict[str, Any]:
    folders = {"dataset.path": "raw", "cache_dir": "cache", "hydra.run.dir": name}
    places = [f"{key}='{scratch / folder}'" for key, folder in folders.items()]
    command = [sys.executable, "-m", "fastexp.train", "dataset=seld", "trainer.max_steps=30", *places, *overrides]
    subprocess.run(command, check=True, capture_output=True)
    result: dict[str, Any] = json.loads((scratch / name / "result.json").read_text())
    preparing = "{time_s:5.1f} s, {peak_rss_mb:4.0f} MiB".format(**result["prepare"])
    print(f"  {name:28} preparing {preparing}; training {result['peak_rss_mb']:5.0f} MiB")
    return result


def loading_cost(store: str, first_batch_s: bool) -> float:
    """Batches of eight windows of 8 s, with augmentation."""
    before, start = own_peak_rss_mb(), time.perf_counter()
    split, generator = SeldDataset(store=store, window_s=8, hop_s=0.5).open("train"), np.random.default_rng(0)
    for _ in range(1 if first_batch_s else 100):
        _batch = split.read(generator.integers(len(split), size=8), generator.integers(2**63, size=8, dtype=np.uint64))
    return time.perf_counter() - start if first_batch_s else own_peak_rss_mb() - before


def read_windows(path: str, rounds: int) -> list[bool]:
    """Each form fills a window of a batch that is already there."""
    store = Store(Path(path))
    clips, array = store["clips"].read()[:-1, :2], zarr.open_array(store.path / "features", mode="r")
    out, generator = np.empty((7, WINDOW_FRAMES, 200), np.float32), np.random.default_rng(0)
    n_windows = WINDOWS_A_ROUND * (rounds + 1)
    windows = list(
        zip(
            generator.integers(len(clips), size=n_windows).tolist(),
            (40 * generator.integers(105, size=n_windows)).tolist(),
            strict=True,
        )
    )

    def by_zarr(clip: int, start: int, out: Any) -> None:
        out[:] = array[:, clip * CLIP_FRAMES + start : clip * CLIP_FRAMES + start + WINDOW_FRAMES]

    def timed(read: Callable[[int, int, Any], object]) -> Callable[[], object]:
        places = cycle(windows)
        return lambda: [read(*next(places), out) for _ in range(WINDOWS_A_ROUND)]

    forms = {
        "floor: a copy from RAM": InMemoryReader(store, clips).read_into,
        "zarr-python": by_zarr,
        "direct": DirectReader(store, clips).read_into,
    }
    times = interleaved_times({name: timed(read) for name, read in forms.items()}, rounds)
    print(f"\nA window of {out.shape}, from the page cache, {store.shard_format('features')}: median ms (quartiles)")
    for name, values in times.items():
        print(f"  {name:24} {spread_ms([value / WINDOWS_A_ROUND for value in values], 2):>24}")
    in_ram, in_zarr, direct = times.values()
    if store.shard_format("features").compression != "none":
        return []
    return [
        target("against RAM", median_ratio(direct, in_ram), at_most=2),
        target("against zarr-python", median_ratio(in_zarr, direct), at_least=4),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=400, help="of 60 s each")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        scratch, tenth = Path(folder), f"dataset.limit={arguments.clips // 10}"
        write_recordings(scratch / "raw", arguments.clips)
        write_recordings(scratch / "long/raw", 2, minutes=10)
        long = train(scratch / "long", "two of 10 minutes")
        small = train(scratch, "a tenth", tenth)
        train(scratch, "a tenth, reference reader", tenth, "dataset.impl=reference")
        met = read_windows(small["data"]["store"], arguments.rounds)
        for name, option in [("lz4", "dataset.compression=lz4"), ("float16", "dataset.dtype=float16")]:
            store = Path(train(scratch, f"a tenth, {name}", tenth, option)["data"]["store"])
            print(f"  {sum(file.stat().st_size for file in store.rglob('c.*')) / 1e6:,.0f} MB")
            read_windows(str(store), arguments.rounds)
        full = train(scratch, "all")
        met += [
            target(
                "the loader's memory",
                in_fresh_process(loading_cost, full["data"]["store"], False),
                at_most=150,
                unit=" MiB",
            ),
            target(
                "the first batch", in_fresh_process(loading_cost, full["data"]["store"], True), at_most=1, unit=" s"
            ),
            target("training", full["peak_rss_mb"], at_most=1500, unit=" MiB"),
        ]
        for name, larger in [("as many", full), ("as long", long)]:
            added = [
                larger["prepare"]["peak_rss_mb"] - small["prepare"]["peak_rss_mb"],
                larger["peak_rss_mb"] - small["peak_rss_mb"],
            ]
            met += [
                target(f"ten times {name}, {phase}", mb, at_most=150, unit=" MiB")
                for phase, mb in zip(("preparing", "training"), added, strict=True)
            ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
