"""The output layer with each translation loss, forward and backward, beside the best forms of cross entropy."""

from collections.abc import Callable
from functools import partial
from statistics import median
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


def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), targets.ravel())


def chunked(hidden: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return F.linear_cross_entropy(hidden.flatten(0, 1), weight, targets.ravel(), options=options)


RIVAL, FLOOR, COMPILED = "a linear layer and cross entropy", "its three products", "those two, compiled"
CHUNKED = {f"`F.linear_cross_entropy`, chunks of {rows}": partial(chunked, rows=rows) for rows in (128, 256, 512, 1024)}
FORMS: dict[str, Step] = {
    RIVAL: with_gradients(cross_entropy),
    COMPILED: with_gradients(torch.compile(cross_entropy, dynamic=False)),
    **{name: with_gradients(loss) for name, loss in CHUNKED.items()},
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
        for rival in (COMPILED, *CHUNKED):
            torch.testing.assert_close(FORMS[rival](*inputs), FORMS[RIVAL](*inputs))
        times = interleaved_times({name: partial(form, *inputs) for name, form in FORMS.items()}, 7 if is_large else 31)
        tuned = min(CHUNKED, key=lambda name: median(times[name]))
        rivals = {name: times[name] for name in (RIVAL, COMPILED, tuned)}
        card.against_best(f"The output layer and AXE, {size}", times["AXE"], rivals, at_least=1)
        if is_large:
            ours_mb, tuned_mb, plain_mb = (
                in_fresh_process(added_memory_mb, form, size) for form in ("AXE", tuned, RIVAL)
            )
            card.memory("", ours_mb, tuned, tuned_mb, at_most=1)
            card.memory("", ours_mb, RIVAL, plain_mb, at_most=0.2)
        card.faster("", times["AXE"], "unfused AXE", times["unfused AXE"], at_least=1)
        card.costs("", times["AXE"], FLOOR, times[FLOOR])
        card.faster('with `reduction="none"`', times["AXE, each"], "unfused AXE", times["unfused AXE"])
        for loss in ("OaXE", "CTC"):
            card.faster(f"with {loss}", times[loss], "its reference", times[f"reference {loss}"])


if __name__ == "__main__":
    main(run)
