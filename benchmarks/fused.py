"""The output layer with each translation loss, forward and backward, beside a linear layer with cross entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import axe_loss, ctc_loss, oaxe_loss
from fastexp.support.memory import own_peak_rss_mb

SIZES = {"default model": (56, 16, 4_000, 128), "large": (32, 64, 32_000, 256)}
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


RIVAL, FLOOR = "a linear layer and cross entropy", "its three products"
FORMS: dict[str, Step] = {
    RIVAL: with_gradients(lambda h, w, targets: F.cross_entropy(F.linear(h, w).flatten(0, 1), targets.ravel())),
    "unfused AXE": ours(axe_loss, fused=False),
    "AXE": ours(axe_loss, fused=True),
    "AXE, each": ours(axe_loss, fused=True, reduction="none"),
    "reference OaXE": ours(oaxe_loss, fused=False, impl="reference"),
    "OaXE": ours(oaxe_loss, fused=True),
    "reference CTC": ours(ctc_loss, fused=False, impl="reference"),
    "CTC": ours(ctc_loss, fused=True),
    FLOOR: three_products,
}


def make_inputs(n_sentences: int, n_positions: int, vocab_size: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden, weight = torch.randn(n_sentences, n_positions, width), torch.randn(vocab_size, width).mul_(width**-0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(1, vocab_size, (n_sentences, n_positions))


def added_memory_mb(form: str, size: str) -> float:
    FORMS[form](*make_inputs(2, 4, 10, 4))
    inputs = make_inputs(*SIZES[size])
    before = own_peak_rss_mb()
    FORMS[form](*inputs)
    return own_peak_rss_mb() - before


def run(card: Scorecard) -> None:
    for size, shape in SIZES.items():
        inputs, is_large = make_inputs(*shape), size == "large"
        torch.testing.assert_close(FORMS["AXE"](*inputs), FORMS["unfused AXE"](*inputs))
        times = interleaved_times({name: partial(form, *inputs) for name, form in FORMS.items()}, 7 if is_large else 31)
        card.faster(f"The output layer and AXE, {size}", times["AXE"], RIVAL, times[RIVAL], 1.4 if is_large else None)
        if is_large:
            ours_mb, theirs_mb = (in_fresh_process(added_memory_mb, form, size) for form in ("AXE", RIVAL))
            card.memory("", ours_mb, RIVAL, theirs_mb, at_most=0.2)
        card.faster("", times["AXE"], "unfused AXE", times["unfused AXE"], at_least=1)
        card.costs("", times["AXE"], FLOOR, times[FLOOR])
        card.faster('with `reduction="none"`', times["AXE, each"], "unfused AXE", times["unfused AXE"])
        for loss in ("OaXE", "CTC"):
            card.faster(f"with {loss}", times[loss], "its reference", times[f"reference {loss}"])


if __name__ == "__main__":
    main(run)
