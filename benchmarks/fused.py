"""The output layer with each translation loss, forward and backward, beside a linear layer with cross entropy."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times, median_ratio, spread_ms, target
from fastexp.losses import axe_loss, ctc_loss, oaxe_loss
from fastexp.support.machine import describe_machine
from fastexp.support.memory import own_peak_rss_mb

SIZES = {"default model": (56, 16, 4_000, 128), "small": (32, 32, 8_000, 256), "large": (32, 64, 32_000, 256)}
Step = Callable[[Tensor, Tensor, Tensor], Any]


def with_gradients(loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Step:
    def step(hidden: Tensor, weight: Tensor, targets: Tensor) -> Any:
        value = loss(hidden, weight, targets).sum()
        return value.detach(), torch.autograd.grad(value, (hidden, weight))

    return step


def ours(loss: Callable[..., Tensor], *, fused: bool, **options: str) -> Step:
    def call(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        n_sentences, n_positions = targets.shape
        labels = targets, [n_positions] * n_sentences, [n_positions // (2 if loss is ctc_loss else 1)] * n_sentences
        if fused:
            return loss(hidden, *labels, projection=weight, **options)
        return loss(F.linear(hidden, weight), *labels, **options)

    return with_gradients(call)


@torch.no_grad()
def three_products(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    """As torch does them, but into buffers that are used again."""
    buffer, gradient = hidden.new_empty(512, len(weight)), torch.zeros_like(weight)
    for states in hidden.flatten(0, 1).split(len(buffer)):
        logits = torch.mm(states, weight.T, out=buffer[: len(states)])
        torch.mm(logits, weight)
        gradient.addmm_(logits.T, states)


FORMS: dict[str, Step] = {
    "linear, cross entropy": with_gradients(lambda h, w, t: F.cross_entropy(F.linear(h, w).flatten(0, 1), t.ravel())),
    "linear, AXE": ours(axe_loss, fused=False),
    "fused AXE": ours(axe_loss, fused=True),
    "fused AXE, reduction=none": ours(axe_loss, fused=True, reduction="none"),
    "linear, reference OaXE": ours(oaxe_loss, fused=False, impl="reference"),
    "fused OaXE": ours(oaxe_loss, fused=True),
    "linear, torch's CTC": ours(ctc_loss, fused=False, impl="reference"),
    "fused CTC": ours(ctc_loss, fused=True),
    "the three products alone": three_products,
}
RIVAL, UNFUSED, FUSED, *_ = FORMS


def make_inputs(n_sentences: int, n_positions: int, vocab_size: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden, weight = torch.randn(n_sentences, n_positions, width), torch.randn(vocab_size, width).mul_(width**-0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(1, vocab_size, (n_sentences, n_positions))


def added_memory_mb(form: str, size: str, threads: int) -> float:
    torch.set_num_threads(threads)
    FORMS[form](*make_inputs(2, 4, 10, 4))
    inputs = make_inputs(*SIZES[size])
    before = own_peak_rss_mb()
    FORMS[form](*inputs)
    return own_peak_rss_mb() - before


def run(size: str, threads: int, rounds: int) -> bool:
    torch.set_num_threads(threads)
    inputs = make_inputs(*SIZES[size])
    torch.testing.assert_close(FORMS[FUSED](*inputs), FORMS[UNFUSED](*inputs))
    times = interleaved_times({name: partial(form, *inputs) for name, form in FORMS.items()}, rounds)
    memory = {name: in_fresh_process(added_memory_mb, name, size, threads) for name in FORMS if size == "large"}
    print(f"\nB, T, V, width = {SIZES[size]}, {threads} thread(s): median ms (quartiles), speed-up, added MiB")
    for name, values in times.items():
        added = f"{memory[name]:8.0f}" if memory else ""
        print(f"  {name:28} {spread_ms(values):>28} {median_ratio(times[RIVAL], values):6.2f}{added}")
    results = [target("speed-up over unfused AXE", median_ratio(times[UNFUSED], times[FUSED]), at_least=1)]
    if memory:
        results.append(target("speed-up over cross entropy", median_ratio(times[RIVAL], times[FUSED]), at_least=1.4))
        results.append(target("memory against cross entropy", memory[FUSED] / memory[RIVAL], at_most=0.2))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(describe_machine())
    results = [run(size, threads, arguments.rounds) for size in arguments.sizes for threads in arguments.threads]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
