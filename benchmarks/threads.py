"""The compiled kernels on all threads against one, at large sizes."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks import axe, triplet
from benchmarks.harness import interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import TripletLoss
from fastexp.models.dlrm import PairwiseDots
from fastexp.models.tables import JoinedTables


def dlrm_pass(n_rows: int = 8192, n_tables: int = 26, dim: int = 64) -> Callable[[], object]:
    tables, ids = JoinedTables([100_000] * n_tables, dim), (100_000 * torch.rand(n_rows, n_tables) ** 8).long()
    torch.nn.init.normal_(tables.weight)
    embedded, dots = torch.randn(n_rows, dim), PairwiseDots(1 + n_tables, dim, "optimized")
    upstream = torch.randn_like(dots(tables(embedded, ids)))
    return lambda: torch.autograd.grad(dots(tables(embedded, ids)), tables.weight, upstream)


def on_threads(count: int, call: Callable[[], object]) -> None:
    torch.set_num_threads(count)
    call()


def run(card: Scorecard) -> None:
    logits, n_threads = axe.make_inputs(*axe.SIZES["64M"]), torch.get_num_threads()
    calls: dict[str, Callable[[], object]] = {
        f"{name}, 64M logits": partial(axe.forward_backward, name, *logits) for name in ("AXE", "CTC")
    }
    for loss in (TripletLoss(mining="hard"), TripletLoss(mining="all")):
        calls[f"`{loss.rule.mining}` triplets, B=4,096"] = partial(
            triplet.forward_backward, loss, *triplet.make_batch(4096)
        )
    calls["DLRM's look-up and products, B=8,192 and D=64"] = dlrm_pass()
    for work, call in calls.items():
        times = interleaved_times({str(count): partial(on_threads, count, call) for count in (1, n_threads)}, 15)
        card.faster(f"{work}, on {n_threads} threads", times[str(n_threads)], "one thread", times["1"], at_least=1.6)


if __name__ == "__main__":
    main(run)
