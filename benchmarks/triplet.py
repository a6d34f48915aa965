"""The triplet loss, forward and backward, beside OML's and PML's and beside one matrix product."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.metric_peers import Loss, oml_hard_loss, pml_loss
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import TripletLoss
from fastexp.support.memory import own_peak_rss_mb

DIM, N_INSTANCES = 128, 4
CASES: dict[tuple[Any, float | None, int], dict[str, float | None]] = {
    ("hard", 0.2, 256): {"OML": 3, "PML": 5},
    ("hard", 0.2, 1024): {"OML": 3, "PML": 5},
    ("all", 0.2, 256): {"PML": 20},
    ("all", 0.2, 1024): {"PML": 80},
    ("all", None, 256): {"PML": None},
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


def compare(card: Scorecard, mining: Any, margin: float | None, size: int) -> None:
    embeddings, labels = make_batch(size)
    losses: dict[str, Loss] = {"OML": oml_hard_loss(margin)} if mining == "hard" else {}  # OML's `all` takes gigabytes.
    losses["PML"] = pml_loss(mining, margin)
    losses["ours"] = TripletLoss(mining=mining, margin=margin)
    calls = {name: partial(forward_backward, loss, embeddings, labels) for name, loss in losses.items()}
    expected = calls["PML"]()
    for call in calls.values():
        torch.testing.assert_close(call(), expected, rtol=1e-4, atol=1e-5)

    product = partial(torch.mm, embeddings.detach(), embeddings.detach().T)
    times = interleaved_times({**calls, "floor": product}, 3 if (mining, size) == ("all", 1024) else 51)
    work = f"`{mining}` triplets{', soft' * (margin is None)}, B={size:,}"
    for peer, bound in CASES[mining, margin, size].items():
        card.faster(work, times["ours"], peer, times[peer], at_least=bound)
        work = ""
    if size == 1024:
        card.costs("", times["ours"], "one product", times["floor"], at_most=2 if mining == "hard" else None)


def run(card: Scorecard) -> None:
    torch.set_num_threads(1)
    for case in CASES:
        compare(card, *case)
    card.figure("What `all` adds at B=1,024", in_fresh_process(added_memory_mb, 1024), " MiB", at_most=100)


if __name__ == "__main__":
    main(run)
