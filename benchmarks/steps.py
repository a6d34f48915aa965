"""Whole training steps, from reading the batch to the update: the optimized side beside the plain one, and the floor.

The plain side runs eagerly and compiled. The floor is its convolutions and matrix products, by torch's profiler.
"""

from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from benchmarks.engine import Loop, overrides, with_the_same_parts
from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp import train
from fastexp.engine.trainer import Trainer
from fastexp.support.errors import InputError
from fastexp.support.memory import keep_freed_activations

WORKLOADS = {
    "the CRNN": ("seld", [], 3, 21, None),
    "SALSA's ResNet": ("seld", ["model=resnet", "sampler.batch_size=4"], 1, 9, None),
    "the clip encoder": ("clips", ["dataset.sample_rate=8000"], 15, 21, None),
    "NAT with AXE": ("translation", [], 8, 21, 1.4),
}
"""The dataset and its overrides, the steps of a round, the rounds, and the target."""
SIDES = {"ours": [], "the reference": ["impl=reference"], "compiled": ["impl=reference", "trainer.compile=true"]}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mkldnn_convolution", "convolution_backward"}
WARMUP_ROUNDS = 4


def loop_of(arguments: list[str]) -> Loop:
    loops = []

    def instead_of_training(trainer: Trainer) -> None:
        loops.append(with_the_same_parts(trainer))
        raise InputError("The benchmark takes the steps.")

    with (
        TemporaryDirectory() as folder,
        patch.object(Trainer, "train", instead_of_training),
        patch("sys.argv", ["train", *arguments, "trainer.isolate=false", f"hydra.run.dir='{folder}'"]),
        patch("fastexp.support.terminal.console.quiet", True),
        suppress(SystemExit),
    ):
        train.main()
    return loops[0]


def measure(arguments: list[str], n_steps: int, rounds: int) -> tuple[dict[str, list[float]], float]:
    """Seconds a step by side, all on the same batches; and those of the reference's products."""
    keep_freed_activations()  # As a job's process does.
    calls = {name: partial(loop_of([*arguments, *own]), n_steps) for name, own in SIDES.items()}
    interleaved_times(calls, WARMUP_ROUNDS)
    times = interleaved_times(calls, rounds, per=n_steps)
    with torch.profiler.profile() as profile:
        calls["the reference"]()
    events = (event for event in profile.key_averages() if event.key.removeprefix("aten::") in PRODUCTS)
    return times, sum(event.self_cpu_time_total for event in events) / 1e6 / n_steps


def run(card: Scorecard) -> None:
    for name, (dataset, own, n_steps, rounds, target) in WORKLOADS.items():
        times, floor_s = in_fresh_process(measure, [*overrides(dataset), *own], n_steps, rounds)
        ours = times.pop("ours")
        card.against_best(f"A step of {name}", ours, times, at_least=target)
        card.figure("the reference's products alone", 1e3 * floor_s, " ms")


if __name__ == "__main__":
    main(run)
