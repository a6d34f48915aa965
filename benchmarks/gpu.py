"""On a GPU: AXE beside cross entropy, and DLRM's look-up and update beside 26 tables."""

import argparse
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.dlrm import BATCH_SIZE, LR, SIZES, random_ids, separate_tables
from benchmarks.harness import interleaved_times, median_ratio, spread_ms, target
from fastexp.losses import axe_loss
from fastexp.optimizers import Adagrad, RowwiseAdagrad
from fastexp.support.machine import describe_machine
from fastexp.support.memory import MIB

GPU = "cuda"
AXE_SHAPE = (128, 64, 32_000)


def timed(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """From an idle GPU until it is idle again, so launching counts as well."""

    def to_the_end(call: Callable[[], object]) -> None:
        call()
        torch.cuda.synchronize()

    return interleaved_times({name: partial(to_the_end, call) for name, call in calls.items()}, rounds)


def added_memory_mb(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def axe(dtype: torch.dtype, rounds: int) -> bool:
    n_sentences, length, vocab_size = AXE_SHAPE
    logits = torch.randn(AXE_SHAPE, dtype=dtype, device=GPU, requires_grad=True)
    targets = torch.randint(1, vocab_size, (n_sentences, length), device=GPU)
    lengths = torch.full((n_sentences,), length, device=GPU)

    def ours(**options: Any) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(axe_loss(logits, targets, lengths, lengths, **options), logits)[0]

    calls = {
        "cross entropy": lambda: torch.autograd.grad(F.cross_entropy(logits.flatten(0, 1), targets.ravel()), logits)[0],
        "AXE, Triton": ours(backend="triton"),
        "AXE, Triton, validate=False": ours(backend="triton", validate=False),
        "floor: a sum and a copy": lambda: logits.detach().clone().sum(),
    }
    slow = {"AXE, torch": ours(backend="torch"), "AXE, reference": ours(impl="reference")}
    expected = slow["AXE, reference"]().float()
    for form in (calls["AXE, Triton"], slow["AXE, torch"]):  # Rounding may flip a few paths.
        off = (form().float() - expected).norm(dim=(1, 2)) > 0.01 * expected.norm(dim=(1, 2))
        assert off.float().mean() < 0.1, "The forms disagree."

    times = timed(calls, rounds) | timed(slow, 5)
    memory = {name: added_memory_mb(call) for name, call in (calls | slow).items()}
    print(f"\nB, T, V = {AXE_SHAPE}, {dtype}: median ms (quartiles), added MiB")
    for name in times:
        print(f"  {name:30} {spread_ms(times[name], 2):>28} {memory[name]:8.0f}")
    return all(
        [
            target("time against cross entropy", median_ratio(times["AXE, Triton"], times["cross entropy"]), at_most=1),
            target("memory against cross entropy", memory["AXE, Triton"] / memory["cross entropy"], at_most=0.5),
        ]
    )


def joined_table(dim: int, upstream: Tensor, make: Callable[..., torch.optim.Optimizer]) -> Callable[[Tensor], None]:
    weight = nn.Parameter(torch.randn(SIZES.sum(), dim, device=GPU))
    starts = torch.tensor(SIZES.cumsum() - SIZES, device=GPU)
    optimizer = make([weight], LR)

    def step(ids: Tensor) -> None:
        F.embedding(ids + starts, weight, sparse=True).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step


def tables(dim: int, rounds: int) -> bool:
    generator, upstream = np.random.default_rng(0), torch.randn(BATCH_SIZE, len(SIZES), dim, device=GPU)
    batches = [random_ids(generator).to(GPU) for _ in range(rounds + 1)]
    steps = {
        "26 tables": separate_tables(dim, upstream),
        "Adagrad, torch": joined_table(dim, upstream, partial(Adagrad, backend="torch")),
        "Adagrad, Triton": joined_table(dim, upstream, partial(Adagrad, backend="triton")),
        "row-wise Adagrad, Triton": joined_table(dim, upstream, partial(RowwiseAdagrad, backend="triton")),
    }
    calls = {name: partial(lambda f, ids: f(next(ids)), step, cycle(batches)) for name, step in steps.items()}
    times = timed(calls, rounds)
    print(f"\nLook-up, backward and update, D = {dim}, batch {BATCH_SIZE}: median ms (quartiles)")
    for name, values in times.items():
        print(f"  {name:30} {spread_ms(values, 2):>28}")
    return target("against 26 tables", median_ratio(times["26 tables"], times["Adagrad, Triton"]), at_least=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=51)
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print(f"{torch.cuda.get_device_name()}; {describe_machine()}")
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    results = [
        *(axe(dtype, rounds) for dtype in (torch.float32, torch.bfloat16)),
        *(tables(d, rounds) for d in (16, 64)),
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
