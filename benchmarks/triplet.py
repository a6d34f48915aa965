"""The triplet loss, forward and backward, beside plain torch, eager and compiled, and beside OML's and PML's."""

from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.metric_peers import Loss, oml_hard_loss, pml_loss
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import TripletLoss
from fastexp.protocols import Side
from fastexp.support.memory import own_peak_rss_mb

DIM, N_INSTANCES = 128, 4
CASES: dict[tuple[Any, float | None, int], float | None] = {
    ("hard", 0.2, 256): 2.5,
    ("hard", 0.2, 1024): 2.5,
    ("all", 0.2, 256): 4,
    ("all", 0.2, 1024): 4,
    ("all", None, 256): None,
}
"""By mining, margin and batch size: the speed-up to reach."""
PLAIN, COMPILED = "plain torch", "plain torch, compiled"


def plain_hard(embeddings: Tensor, labels: Tensor, margin: float | None) -> Tensor:
    with torch.no_grad():
        distances, same = torch.cdist(embeddings, embeddings), labels[:, None] == labels
        positives, negatives = distances.where(same, -1).max(1)[1], distances.where(~same, torch.inf).min(1)[1]
    near, far = ((embeddings - embeddings[rows]).norm(dim=1) for rows in (positives, negatives))
    return _cost(near - far, margin).mean()


def plain_all(embeddings: Tensor, labels: Tensor, margin: float | None) -> Tensor:
    distances, other = torch.cdist(embeddings, embeddings), labels[:, None] != labels
    anchors, positives = (~other & ~torch.eye(len(labels), dtype=torch.bool)).nonzero(as_tuple=True)
    mined = other[anchors]
    return (
        _cost(distances[anchors, positives, None] - distances[anchors], margin) * mined
    ).sum() / mined.count_nonzero()


def _cost(gaps: Tensor, margin: float | None) -> Tensor:
    return F.softplus(gaps) if margin is None else (gaps + margin).relu()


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
    plain = partial(plain_hard if mining == "hard" else plain_all, margin=margin)
    torch.compiler.reset()
    losses: dict[str, Loss] = {PLAIN: plain, COMPILED: torch.compile(plain, dynamic=False)}
    losses |= {impl: TripletLoss(mining=mining, margin=margin, impl=impl) for impl in get_args(Side)}
    libraries = {"OML": oml_hard_loss(margin)} if mining == "hard" else {}  # OML's `all` takes gigabytes.
    libraries["PML"] = pml_loss(mining, margin)
    calls = {name: partial(forward_backward, loss, embeddings, labels) for name, loss in (losses | libraries).items()}
    for call in calls.values():
        torch.testing.assert_close(call(), calls["PML"](), rtol=1e-4, atol=1e-5)

    times = interleaved_times({name: calls[name] for name in losses}, 101)
    work = f"`{mining}` triplets{', soft' * (margin is None)}, B={size:,}"
    rivals = {name: times[name] for name in (PLAIN, COMPILED)}
    card.against_best(work, times["optimized"], rivals, at_least=CASES[mining, margin, size])
    slow = interleaved_times({name: calls[name] for name in ("optimized", *libraries)}, 3 if size > 256 else 21)
    for library in libraries:
        card.faster("", slow["optimized"], library, slow[library])
    card.costs("its reference", times["reference"], PLAIN, times[PLAIN], at_most=1.3)


def run(card: Scorecard) -> None:
    for case in CASES:
        compare(card, *case)
    card.figure("What `all` adds at B=1,024", in_fresh_process(added_memory_mb, 1024), " MiB", at_most=100)


if __name__ == "__main__":
    main(run)
