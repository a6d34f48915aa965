"""A store of DCASE 2021's size, (7, 1920000, 200): its memory in preparing, loading and training, and reading windows.

It needs 17 GB of disk for a few minutes.
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import zarr
from torch.utils.data import DataLoader

from benchmarks.harness import in_fresh_process, interleaved_times, run_command
from benchmarks.scorecard import Scorecard, main
from examples import own_features
from fastexp.datasets import FeatureStore, SeldDataset, write_features
from fastexp.datasets.seld.batches import DirectReader, InMemoryReader
from fastexp.datasets.seld.demo import RATE, make_scene
from fastexp.metrics.seld.events import write_events
from fastexp.storage.store import Store
from fastexp.support.memory import own_peak_rss_mb

N_CLIPS, WINDOW_FRAMES, CLIP_FRAMES, WINDOWS_A_ROUND = 400, 640, 4800, 20


def write_recordings(folder: Path, n_train: int, minutes: int = 1) -> None:
    """One scene, turned a little further in time in each file, so that no two are equal."""
    audio, events = make_scene(np.random.default_rng(0), "foa", 600 * minutes)
    samples = (audio.T * 32767).astype(np.int16, order="C")
    for k, split in enumerate(["val", *["train"] * n_train]):
        (folder / split).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / split / f"{k}.wav", np.roll(samples, k, 0), RATE)
        write_events(folder / split / f"{k}.csv", events)


def train(scratch: Path, name: str, *overrides: str) -> dict[str, Any]:
    paths = {"dataset__path": scratch / "raw", "cache_dir": scratch / "cache"}
    return run_command("train", scratch / name, "dataset=seld", "trainer.max_steps=30", *overrides, **paths)


def loading_cost(store: str, first_batch_s: bool) -> float:
    """Batches of eight windows of 8 s, with augmentation."""
    before, start = own_peak_rss_mb(), time.perf_counter()
    split, generator = SeldDataset(store=store, window_s=8, hop_s=0.5).open("train"), np.random.default_rng(0)
    for _ in range(1 if first_batch_s else 100):
        _batch = split.read(generator.integers(len(split), size=8), generator.integers(2**63, size=8, dtype=np.uint64))
    return time.perf_counter() - start if first_batch_s else own_peak_rss_mb() - before


def writing_own_features(path: Path) -> float:
    before = own_peak_rss_mb()
    write_features(path, own_features.recordings(N_CLIPS), frames_per_label=own_features.FRAMES_PER_LABEL)
    return own_peak_rss_mb() - before


def reading_own_features(path: Path) -> float:
    """What opening the store and 300 of the example's batches add to a process that has imported torch."""
    before = own_peak_rss_mb()
    for _batch in islice(DataLoader(FeatureStore(path).windows(WINDOW_FRAMES, 40), 8, shuffle=True), 300):
        pass
    return own_peak_rss_mb() - before


def read_windows(path: str, rounds: int = 15) -> list[list[float]]:
    """Each form fills a window of a batch that is already there."""
    import tensorstore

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

    kept = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/features"}}).result()

    def by_tensorstore(clip: int, start: int, out: Any) -> None:
        window = kept[:, clip * CLIP_FRAMES + start : clip * CLIP_FRAMES + start + WINDOW_FRAMES]
        tensorstore.array(out, copy=False, write=True).write(window.translate_to[0].astype(np.float32)).result()

    def timed(read: Callable[[int, int, Any], object]) -> Callable[[], object]:
        places = cycle(windows)
        return lambda: [read(*next(places), out) for _ in range(WINDOWS_A_ROUND)]

    forms: dict[str, Callable[[int, int, Any], object]] = {
        "floor: a copy from RAM": InMemoryReader(store, clips).read_into,
        "zarr-python": by_zarr,
        "tensorstore": by_tensorstore,
        "direct": DirectReader(store, clips).read_into,
    }
    forms["direct"](*windows[0], expected := np.empty_like(out))
    for read in forms.values():
        read(*windows[0], out)
        np.testing.assert_array_equal(out, expected)
    return [*interleaved_times({name: timed(read) for name, read in forms.items()}, rounds, WINDOWS_A_ROUND).values()]


def run(card: Scorecard) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch, tenth = Path(folder), f"dataset.limit={N_CLIPS // 10}"
        card.figure(
            "What writing one's own features adds", in_fresh_process(writing_own_features, scratch / "own"), " MiB"
        )
        card.figure(
            "and reading them in a DataLoader",
            in_fresh_process(reading_own_features, scratch / "own"),
            " MiB",
            at_most=150,
        )
        shutil.rmtree(scratch / "own")
        write_recordings(scratch / "raw", N_CLIPS)
        write_recordings(scratch / "long/raw", 2, minutes=10)
        long, small = train(scratch / "long", "long"), train(scratch, "small", tenth)
        in_ram, in_zarr, in_tensorstore, direct = read_windows(small["data"]["store"])
        card.costs("Reading a window of 8 s", direct, "a copy from RAM", in_ram, at_most=1.5)
        card.against_best("", direct, {"zarr-python": in_zarr, "tensorstore": in_tensorstore}, at_least=1)
        for option in ("dataset.compression=lz4", "dataset.dtype=float16"):
            in_ram, *_, direct = read_windows(train(scratch, option[-3:], tenth, option)["data"]["store"])
            card.costs(f"with `{option}`", direct, "a copy from RAM", in_ram)
        reference_mb = train(scratch, "reference", tenth, "dataset.impl=reference")["peak_rss_mb"]
        card.memory(f"Training on {N_CLIPS // 10} minutes", small["peak_rss_mb"], "the reference reader", reference_mb)

        full = train(scratch, "full")
        card.figure(f"Preparing {N_CLIPS} minutes", full["prepare"]["time_s"], " s")
        card.figure("", full["prepare"]["peak_rss_mb"], " MiB")
        card.figure("Training on them", full["peak_rss_mb"], " MiB", at_most=1500)
        store = full["data"]["store"]
        card.figure(
            "Verifying the store as new to a cache, and a first batch",
            in_fresh_process(loading_cost, store, True),
            " s",
        )
        card.figure("Opening it again, and a first batch", in_fresh_process(loading_cost, store, True), " s", at_most=1)
        card.figure("What a hundred batches add", in_fresh_process(loading_cost, store, False), " MiB", at_most=150)
        for name, larger in [("as many", full), ("as long", long)]:
            stages = (larger, small), (larger["prepare"], small["prepare"])
            added = max(more["peak_rss_mb"] - less["peak_rss_mb"] for more, less in stages)
            card.figure(f"The most that recordings ten times {name} add", added, " MiB", at_most=150)


if __name__ == "__main__":
    main(run)
