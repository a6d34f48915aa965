"""With each dataset's defaults: the engine beside a hand-written loop, its wait for data, and a job's start.

The data are Multi30k, Criteo's first rows and FSDD where FASTEXP_SHARED has them, and otherwise the demo's.
"""

import copy
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

from benchmarks.harness import SHARED_DATA, in_fresh_process, interleaved_times, run_command
from benchmarks.scorecard import Scorecard, main
from fastexp import train
from fastexp.engine.trainer import Trainer
from fastexp.protocols import Sampler
from fastexp.runs.folder import RunFolder

DATASETS = {
    "translation": ("translation/multi30k", 3),
    "criteo": ("criteo/kaggle_train_10k.tsv", 200),
    "seld": (None, 3),
    "clips": ("clips/fsdd/clips.csv", 10),
}
"""The real data, and the steps of a round."""
Loop = Callable[[int], None]
"""Takes so many steps."""
ROUNDS, STARTS = 31, 5
BARE_START = "import torch; torch.optim.AdamW([torch.zeros(1, requires_grad=True)])"


def overrides(dataset: str) -> list[str]:
    real = DATASETS[dataset][0]
    path = [f"dataset.path='{SHARED_DATA / real}'"] if real and (SHARED_DATA / real).exists() else []
    return [f"dataset={dataset}", "trainer.device=cpu", *path]


def epochs(sampler: Sampler) -> Iterator[Sequence[int]]:
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from sampler


def by_hand(trainer: Trainer, batches: Iterable[Sequence[int]], generator: np.random.Generator) -> None:
    """The same parts on the same batches, with nothing seeded, timed, checked or written."""
    parts, clip_norm = trainer.parts, trainer.config.trainer.clip_norm
    (optimizer,) = parts.optimizers
    for indices in batches:
        batch = parts.train.read(np.array(indices), generator.bit_generator.random_raw(len(indices)))
        counts = parts.task.counts(batch)
        loss: Any = sum(total / counts[term] for term, total in parts.task(batch, 1).sums.items())
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(parts.task.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()


def with_the_same_parts(trainer: Trainer) -> Loop:
    batches, generator = epochs(copy.deepcopy(trainer.parts.sampler)), np.random.default_rng(0)
    return lambda n_steps: by_hand(trainer, islice(batches, n_steps), generator)


def race(
    arguments: list[str], n_steps: int, make_loop: Callable[[Trainer], Loop]
) -> tuple[list[float], list[float], float]:
    """Seconds a step of the engine and by hand, and the engine's share of waiting for data."""
    found: list[list[float]] = []

    def instead_of_training(trainer: Trainer) -> None:
        ours, loop = trainer.batches(), make_loop(trainer)
        calls = {"engine": lambda: trainer.fit(islice(ours, n_steps), n_steps), "hand": lambda: loop(n_steps)}
        with patch.object(Trainer, "validate"):
            found.extend(interleaved_times(calls, ROUNDS, per=n_steps).values())
        trainer.validate()

    with TemporaryDirectory() as folder:
        settings = ["trainer.isolate=false", "trainer.max_steps=100000", f"hydra.run.dir='{folder}'"]
        with (
            patch.object(Trainer, "train", instead_of_training),
            patch("sys.argv", ["train", *arguments, *settings]),
            patch("fastexp.train.show"),
            patch("fastexp.support.terminal.console.quiet", True),
        ):
            train.main()
        steps = [step["time_s"] for step in RunFolder(Path(folder)).read_steps()[n_steps:]]
    return found[0], found[1], sum(step["data"] for step in steps) / sum(sum(step.values()) for step in steps)


def until_first_step(dataset: str) -> None:
    with TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "fastexp.train", *overrides(dataset), f"hydra.run.dir='{folder}'"]
        job, steps = subprocess.Popen(line, stderr=subprocess.DEVNULL), Path(folder, "steps.jsonl")
        while not steps.exists():
            assert job.poll() is None, "The job failed."
            time.sleep(0.01)
        for process in psutil.Process(job.pid).children(recursive=True):
            process.kill()
        job.kill()
        job.wait()


def until_optimizer() -> None:
    subprocess.run([sys.executable, "-c", f"{BARE_START}; import os; os._exit(0)"], check=True)


def run(card: Scorecard) -> None:
    for dataset in DATASETS:
        with TemporaryDirectory() as folder:  # It warms the caches.
            run_command("train", Path(folder), *overrides(dataset), "trainer.max_steps=1")
        engine, hand, waiting = in_fresh_process(race, overrides(dataset), DATASETS[dataset][1], with_the_same_parts)
        card.costs(f"A step of `{dataset}`", engine, "a hand-written loop", hand, at_most=1.03)
        if dataset == "criteo":  # Only this step is short enough for the difference to stand out from the noise.
            added = median(ours - theirs for ours, theirs in zip(engine, hand, strict=True))
            card.figure("of which the engine's own cost", 1e3 * added, " ms", at_most=0.25)
        card.figure("of which waiting for data", 100 * waiting, "%", at_most=5)
    calls: dict[str, Callable[[], None]] = {"bare": until_optimizer}
    calls |= {dataset: partial(until_first_step, dataset) for dataset in DATASETS}
    bare, *starts = interleaved_times(calls, STARTS).values()
    card.figure("Importing torch and building an optimizer", median(bare), " s")
    for dataset, times in zip(DATASETS, starts, strict=True):
        more = median(ours - theirs for ours, theirs in zip(times, bare, strict=True))
        card.figure(f"more than that, to the end of the first step of `{dataset}`", more, " s", at_most=2)


if __name__ == "__main__":
    main(run)
