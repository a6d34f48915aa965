"""On a GPU: AXE beside cross entropy, and DLRM's look-up and update beside 26 tables."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import fused
from benchmarks.dlrm import BATCH_SIZE, LR, SIZES, random_ids, separate_tables
from benchmarks.harness import interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import axe_loss
from fastexp.optimizers import Adagrad
from fastexp.support.memory import MIB

GPU = "cuda"
AXE_SHAPE = (128, 64, 32_000)
ROUNDS = 51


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


def axe(card: Scorecard, dtype: torch.dtype) -> None:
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

    times, slow_times = timed(calls, ROUNDS), timed({"ours": calls["AXE, Triton"], **slow}, 3)
    ours_mb, theirs_mb = (added_memory_mb(calls[name]) for name in ("AXE, Triton", "cross entropy"))
    work = f"AXE in {str(dtype).removeprefix('torch.')}, {torch.cuda.get_device_name()}"
    card.costs(work, times["AXE, Triton"], "cross entropy", times["cross entropy"], at_most=1)
    card.memory("", ours_mb, "cross entropy", theirs_mb, at_most=0.5)
    card.costs("", times["AXE, Triton"], "a copy and a sum", times["floor: a sum and a copy"])
    card.faster("", slow_times["ours"], "`backend=torch`", slow_times["AXE, torch"])
    card.costs("with `validate=False`", times["AXE, Triton, validate=False"], "cross entropy", times["cross entropy"])


def fused_axe(card: Scorecard, width: int = 512) -> None:
    n_sentences, length, vocab_size = AXE_SHAPE
    hidden, weight, targets = (x.detach().to(GPU) for x in fused.make_inputs(n_sentences, length, vocab_size, width))
    inputs = hidden.requires_grad_(), weight.requires_grad_(), targets
    calls = {name: partial(fused.FORMS[name], *inputs) for name in ("AXE", "unfused AXE")}
    times = timed(calls, 11)
    card.faster("The output layer and AXE, fused", times["AXE"], "unfused", times["unfused AXE"])
    card.memory("", added_memory_mb(calls["AXE"]), "unfused", added_memory_mb(calls["unfused AXE"]))


def joined_table(dim: int, upstream: Tensor, make: Callable[..., torch.optim.Optimizer]) -> Callable[[Tensor], None]:
    weight = nn.Parameter(torch.randn(SIZES.sum(), dim, device=GPU))
    starts = torch.tensor(SIZES.cumsum() - SIZES, device=GPU)
    optimizer = make([weight], LR)

    def step(ids: Tensor) -> None:
        F.embedding(ids + starts, weight, sparse=True).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step


def tables(card: Scorecard, dim: int) -> None:
    generator, upstream = np.random.default_rng(0), torch.randn(BATCH_SIZE, len(SIZES), dim, device=GPU)
    batches = [random_ids(generator).to(GPU) for _ in range(ROUNDS + 1)]
    steps = {
        "26 tables": separate_tables(dim, upstream),
        "Adagrad, torch": joined_table(dim, upstream, partial(Adagrad, backend="torch")),
        "Adagrad, Triton": joined_table(dim, upstream, partial(Adagrad, backend="triton")),
    }
    calls = {name: partial(lambda f, ids: f(next(ids)), step, cycle(batches)) for name, step in steps.items()}
    times = timed(calls, ROUNDS)
    card.faster(f"Look-up, backward and update, D={dim}", times["Adagrad, Triton"], "26 tables", times["26 tables"], 3)
    card.faster("", times["Adagrad, Triton"], "`backend=torch`", times["Adagrad, torch"])


def run(card: Scorecard) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    for dtype in (torch.float32, torch.bfloat16):
        axe(card, dtype)
    for dim in (16, 64):
        tables(card, dim)
    fused_axe(card)


if __name__ == "__main__":
    main(run)
