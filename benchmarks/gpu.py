"""On a GPU: AXE beside eager and compiled cross entropy, CTC beside torch's, and DLRM's table beside 26."""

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
from fastexp.losses import axe_loss, ctc_loss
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


def sentences(card: Scorecard, dtype: torch.dtype) -> None:
    n_sentences, length, vocab_size = AXE_SHAPE
    logits = torch.randn(AXE_SHAPE, dtype=dtype, device=GPU, requires_grad=True)
    targets = torch.randint(1, vocab_size, (n_sentences, length), device=GPU)
    lengths = torch.full((n_sentences,), length, device=GPU)
    halves = targets[:, ::2].contiguous(), lengths, lengths // 2

    def gradient(loss: Callable[..., Tensor], *labels: Tensor, **options: Any) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(loss(logits, *labels, **options), logits)[0]

    ours = partial(gradient, axe_loss, targets, lengths, lengths)
    rivals = {
        "cross entropy": gradient(cross_entropy, targets),
        "compiled cross entropy": gradient(torch.compile(cross_entropy, dynamic=False), targets),
    }
    calls = {
        "AXE": ours(backend="triton"),
        "unvalidated": ours(backend="triton", validate=False),
        "floor": lambda: logits.detach().clone().sum(),
        "CTC": gradient(ctc_loss, *halves, reduction="sum"),
        "torch's CTC": gradient(torch_ctc, *halves),
    }
    slow = {"torch": ours(backend="torch"), "reference": ours(impl="reference")}
    for form, expected in [("AXE", "reference"), ("torch", "reference"), ("CTC", "torch's CTC")]:
        check_gradients(form, (calls | slow)[form](), (calls | slow)[expected]())

    times, slow_times = timed(calls | rivals, ROUNDS), timed({"AXE": calls["AXE"], **slow}, 3)
    work = f"AXE in {str(dtype).removeprefix('torch.')}, {torch.cuda.get_device_name()}"
    card.costs(work, times["AXE"], "cross entropy", times["cross entropy"], at_most=0.7)
    card.costs("", times["AXE"], "compiled cross entropy", times["compiled cross entropy"])
    card.costs("", times["AXE"], "a copy and a sum", times["floor"])
    for name, rival in rivals.items():
        card.memory("", added_memory_mb(calls["AXE"]), name, added_memory_mb(rival))
    card.faster("", slow_times["AXE"], "`backend=torch`", slow_times["torch"])
    card.faster("", slow_times["AXE"], "the reference", slow_times["reference"])
    card.costs("with `validate=False`", times["unvalidated"], "cross entropy", times["cross entropy"])
    card.faster("CTC", times["CTC"], "torch's CTC in float32", times["torch's CTC"], at_least=1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.ravel())


def torch_ctc(logits: Tensor, targets: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    log_probs = logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1)
    return F.ctc_loss(log_probs, targets, positions, lengths, reduction="sum")


def check_gradients(name: str, found: Tensor, expected: Tensor) -> None:
    """Rounding may flip the best path of a few sentences."""
    is_off = (found.float() - expected.float()).norm(dim=(1, 2)) > 0.01 * expected.float().norm(dim=(1, 2))
    assert is_off.float().mean() < 0.1, f"{name} has other gradients."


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
        sentences(card, dtype)
    for dim in (16, 64):
        tables(card, dim)
    fused_axe(card)


if __name__ == "__main__":
    main(run)
