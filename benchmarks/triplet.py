"""The triplet loss, forward and backward, beside OML's and PML's and beside one matrix product."""

import argparse
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times, median_ratio, spread_ms, target
from benchmarks.metric_peers import Loss, oml_hard_loss, pml_loss
from fastexp.losses import TripletLoss
from fastexp.support.machine import describe_machine
from fastexp.support.memory import own_peak_rss_mb

DIM, N_INSTANCES = 128, 4
CASES: dict[tuple[Any, float | None, int], dict[str, float]] = {
    ("hard", 0.2, 256): {"OML": 3, "PML": 5},
    ("hard", 0.2, 1024): {"OML": 3, "PML": 5},
    ("all", 0.2, 256): {"PML": 20},
    ("all", 0.2, 1024): {"PML": 80},
    ("all", None, 256): {},
    ("all", None, 1024): {},
}
"""By mining, margin and batch size: the speed-ups to reach."""


def make_batch(size: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    return torch.randn(size, DIM, requires_grad=True), torch.arange(size) // N_INSTANCES


def forward_backward(loss: Loss, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    value = loss(embeddings, labels)
    return value.detach(), torch.autograd.grad(value, embeddings)[0]


def added_memory_mb(size: int) -> float:
    loss, batch = TripletLoss(mining="all"), make_batch(size)
    forward_backward(loss, *make_batch(8))
    before = own_peak_rss_mb()
    forward_backward(loss, *batch)
    return own_peak_rss_mb() - before


def run(mining: Any, margin: float | None, size: int, rounds: int) -> bool:
    embeddings, labels = make_batch(size)
    losses: dict[str, Loss] = {"OML": oml_hard_loss(margin)} if mining == "hard" else {}  # OML's `all` takes gigabytes.
    losses["PML"] = pml_loss(mining, margin)
    losses |= {impl: TripletLoss(mining=mining, margin=margin, impl=impl) for impl in ("reference", "optimized")}
    calls = {name: partial(forward_backward, loss, embeddings, labels) for name, loss in losses.items()}
    expected = calls["PML"]()
    for call in calls.values():
        torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-5)

    product = partial(torch.mm, embeddings.detach(), embeddings.detach().T)
    times = interleaved_times(
        {**calls, "floor: one product": product}, 3 if (mining, size) == ("all", 1024) else rounds
    )
    print(f"\n{mining}, margin {margin}, B = {size}, {torch.get_num_threads()} thread(s): median ms (quartiles)")
    for name, values in times.items():
        print(f"  {name:20} {spread_ms(values, 2):>32} {median_ratio(values, times['optimized']):8.2f}x")
    bounds = CASES[mining, margin, size].items()
    met = [target(f"against {peer}", median_ratio(times[peer], times["optimized"]), at_least=x) for peer, x in bounds]
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    print(describe_machine())
    met = []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        met += [run(*case, arguments.rounds) for case in CASES]
    met.append(
        target("all triplets at B = 1024, added", in_fresh_process(added_memory_mb, 1024), at_most=100, unit=" MiB")
    )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
