"""Three ranks' gradients, however they come to be summed."""

import multiprocessing
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastexp.engine.distributed import GradientSum, Ranks
from fastexp.support.machine import Member

N_RANKS, N_STEPS = 3, 5


class Model(nn.Module):
    """More than one of DDP's buckets, a sparse table, and parameters that some ranks or all leave unused."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.reentrant = nn.Embedding(9, 600, sparse=True), reentrant
        self.first, self.second = nn.Linear(600, 600), nn.Linear(600, 7)
        self.sometimes, self.never = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def losses(self, step, rank):
        """Rank 2 is idle in step 2, and one layer is frozen in step 3."""
        self.second.requires_grad_(step != 3)
        for part in range(0 if (step, rank) == (2, 2) else 2):
            rows = self.table(torch.tensor([step, rank, part + 5]))
            hidden = checkpoint(self.first, rows, use_reentrant=True) if self.reentrant else self.first(rows)
            yield part, self.second(hidden).square().sum() * (self.sometimes if (rank, part) == (1, 0) else 1)

    def take_gradients(self):
        found = {name: p.grad.to_dense().clone() for name, p in self.named_parameters() if p.grad is not None}
        self.zero_grad()
        return found


def summed(ranks, steps, *, reentrant=False, is_checked=False):
    model = Model(reentrant)
    total, found = GradientSum(list(model.parameters()), ranks, is_checked=is_checked), []
    for step in steps:
        for part, loss in model.losses(step, ranks.rank):
            total.backward(loss, is_last=part == 1)
        numbers = dict.fromkeys(range(40 * (step == 4)), 1) | {
            "rank": ranks.rank
        }  # At last, more than the carrier holds.
        assert total.finish(numbers) == dict.fromkeys(numbers, 3)
        assert model.table.weight.grad.is_sparse
        found.append(model.take_gradients())
    return found


def one_rank(rank, rendezvous):
    ranks = Ranks(Member(rank, N_RANKS, rank, rendezvous))
    ranks.start_training(torch.device("cpu"))
    steps, alone = range(N_STEPS), Model()
    overlapped = summed(ranks, steps)
    for step in steps:
        for other in range(N_RANKS):
            for _, loss in alone.losses(step, other):
                loss.backward()
        torch.testing.assert_close(overlapped[step], alone.take_gradients())
    resumed = [summed(ranks, [step])[0] for step in steps]
    for other in (resumed, summed(ranks, steps, reentrant=True), summed(ranks, steps, is_checked=True)):
        torch.testing.assert_close(other, overlapped, rtol=0, atol=0)
    assert ranks.totals({"all": 1, rank: 0.5}) == {"all": 3, 0: 0.5, 1: 0.5, 2: 0.5}
    assert ranks.totals({"new": 0} if rank == 2 else {"all": rank}) == {"all": 1, "new": 0}
    ranks.leave()


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="It forks.")
def test_every_way_gives_the_same_bits(tmp_path):
    start = multiprocessing.get_context("fork").Process
    processes = [start(target=one_rank, args=(k, (tmp_path / "ranks").as_uri()), daemon=True) for k in range(N_RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
    assert [process.exitcode for process in processes] == [0] * N_RANKS
