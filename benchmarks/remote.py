"""Training from a store in a bucket, and preparing on Dask beside local threads."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.criteo_data import write_days
from benchmarks.harness import run_command
from benchmarks.s3 import Server, serving
from benchmarks.scorecard import Scorecard, main
from benchmarks.seld_store import write_recordings

DELAY_S, ROUNDS = 0.02, 1
TRAINING = {
    "SELD": ("dataset=seld", "trainer.max_steps=150"),
    "Criteo": ("dataset=criteo", "sampler.batch_size=512"),
}


def bytes_in(folder: Path, pattern: str) -> int:
    total = 0
    for file in folder.glob(pattern):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def data_seconds(run: Path) -> tuple[float, float]:
    """Return the seconds that the steps spent on data, and in all."""
    times = [json.loads(line)["time_s"] for line in (run / "steps.jsonl").read_text().splitlines()]
    return sum(step["data"] for step in times), sum(sum(step.values()) for step in times)


def train_from_bucket(card: Scorecard, server: Server, name: str, raw: Path, scratch: Path) -> None:
    # The server needs one of the two cores.
    keys, url, cache = (*TRAINING[name], "trainer.threads=1"), f"s3://bucket/{name}", scratch / "small"
    paths = {"dataset__path": raw, "cache_dir": scratch / "cache"}
    run_command("prepare", scratch / "prepare", *keys, f"publish={url}", **paths)
    local = run_command("train", scratch / "local", *keys, **paths)
    limit, most = bytes_in(Path(local["data"]["store"]), "**/c.*") // 4, 0
    server.behave(delay_s=DELAY_S)
    with ThreadPoolExecutor(1) as pool:
        own = *keys, f"dataset.store={url}", f"cache_gb={limit / 1e9}"
        remote = pool.submit(run_command, "train", scratch / "remote", *own, cache_dir=cache)
        while not remote.done():
            most = max(most, bytes_in(cache, "blocks/[0-9a-f]*"))
            time.sleep(0.5)
    server.behave()
    assert remote.result()["weights_sha256"] == local["weights_sha256"]
    (data_s, all_s), (local_data_s, local_s) = data_seconds(scratch / "remote"), data_seconds(scratch / "local")
    work = f"{name} from a bucket 20 ms away, with a cache of {limit / 1e6:,.0f} MB, a quarter of the store"
    card.figure(f"{work}: time on data", 100 * data_s / all_s, "%", at_most=10)
    card.figure("The same from the disk", 100 * local_data_s / local_s, "%")
    card.costs("Its steps", [all_s], "from the disk", [local_s])
    card.figure("The fullest that its cache was seen", 100 * most / limit, "%", at_most=100)


def prepare_on_dask(card: Scorecard, work: str, dataset: str, raw: Path, scratch: Path) -> None:
    times: dict[str, list[float]] = {"null": [], "local": []}
    results: dict[str, Any] = {}
    for number in range(ROUNDS):
        for cluster in sorted(times, reverse=bool(number % 2)):
            os.sync()
            keys, start = (f"dataset={dataset}", f"cluster={cluster}", "trainer.threads=2"), time.perf_counter()
            results[cluster] = run_command(
                "prepare", scratch / "run", *keys, dataset__path=raw, cache_dir=scratch / "run/cache"
            )
            times[cluster].append(time.perf_counter() - start)
            shutil.rmtree(scratch / "run")
    assert results["null"]["data"]["fingerprint"] == results["local"]["data"]["fingerprint"]
    card.costs(f"Preparing {work} on two Dask workers", times["local"], "two threads", times["null"], 1.3)


def with_data(write: Callable[[Path], object], measure: Callable[[Path, Path], None]) -> None:
    with tempfile.TemporaryDirectory() as name:
        (raw := Path(name, "raw")).mkdir()
        write(raw)
        measure(raw, Path(name))


def run(card: Scorecard) -> None:
    with serving() as server:
        with_data(lambda raw: write_recordings(raw, 40), partial(train_from_bucket, card, server, "SELD"))
        with_data(lambda raw: write_days(raw, 8, 300_000), partial(train_from_bucket, card, server, "Criteo"))
    with_data(lambda raw: write_recordings(raw, 300), partial(prepare_on_dask, card, "300 minutes of audio", "seld"))
    with_data(lambda raw: write_days(raw, 16, 3_000_000), partial(prepare_on_dask, card, "48M click rows", "criteo"))


if __name__ == "__main__":
    main(run)
