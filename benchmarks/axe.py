"""AXE and CTC, forward and backward, beside cross entropy, eager and compiled, and beside plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import axe_loss, ctc_loss
from fastexp.support.memory import own_peak_rss_mb

SIZES = {"8M logits": (32, 32, 8_000), "24M": (32, 48, 16_000), "64M": (32, 64, 32_000)}
ROUNDS = 11


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(targets, (0, 1)).flatten(), reduction="sum")


def gather_once(logits: Tensor, targets: Tensor) -> Tensor:
    """One gather, then the anti-diagonals under autograd, each as a few slices of costs that were skewed up front."""
    (n_sentences, n_positions, _), n_targets = logits.shape, targets.shape[1]
    costs = -logits.log_softmax(-1).gather(-1, F.pad(targets, (1, 0))[:, None].expand(-1, n_positions, -1))
    i = torch.arange(n_targets + 1)
    j = torch.arange(1, n_positions + n_targets + 1)[:, None] - i
    position = (j - 1).clamp(0, n_positions - 1)
    older = previous = torch.full((n_sentences, n_targets + 1), torch.inf)
    previous = previous.masked_fill(i == 0, 0)
    for token, blank in zip(costs[:, position, i].unbind(1), costs[:, position, 0].unbind(1), strict=True):
        above, corner = (F.pad(diagonal[:, :-1], (1, 0), value=torch.inf) for diagonal in (previous, older))
        older, previous = previous, torch.stack([corner + token, previous + blank, above + token]).min(0).values
    return previous[:, -1].sum()


def fastexp_axe(logits: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return axe_loss(logits, targets, *_lengths(logits, targets), reduction="sum", **options)


def torch_ctc(logits: Tensor, targets: Tensor) -> Tensor:
    log_probs, targets = logits.log_softmax(-1).transpose(0, 1), targets[:, ::2]
    return F.ctc_loss(log_probs, targets, *_lengths(logits, targets), reduction="sum")


def fastexp_ctc(logits: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return ctc_loss(logits, targets[:, ::2], *_lengths(logits, targets[:, ::2]), reduction="sum", **options)


def _lengths(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return torch.full((len(logits),), logits.shape[1]), torch.full((len(logits),), targets.shape[1])


EAGER, COMPILED, PLAIN, CTC = "cross entropy", "compiled cross entropy", "AXE in plain torch", "torch's CTC in float32"
FORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    EAGER: cross_entropy,
    COMPILED: torch.compile(cross_entropy, dynamic=False),
    PLAIN: gather_once,
    "AXE": fastexp_axe,
    "AXE, torch": partial(fastexp_axe, backend="torch"),
    "AXE, reference": partial(fastexp_axe, impl="reference"),
    CTC: torch_ctc,
    "CTC": fastexp_ctc,
    "CTC, reference": partial(fastexp_ctc, impl="reference"),
}


def make_inputs(n_sentences: int, n_positions: int, vocab_size: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    logits = torch.randn(n_sentences, n_positions, vocab_size, requires_grad=True)
    return logits, torch.randint(1, vocab_size, (n_sentences, n_positions - 1))


def forward_backward(form: str, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    loss = FORMS[form](logits, targets)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def added_memory_mb(form: str, shape: tuple[int, int, int]) -> float:
    """The rise in peak memory over one call: the gradient counts, the logits and one-off imports do not."""
    forward_backward(form, *make_inputs(2, 4, 10))
    inputs = make_inputs(*shape)
    before = own_peak_rss_mb()
    forward_backward(form, *inputs)
    return own_peak_rss_mb() - before


def run(card: Scorecard) -> None:
    for size, shape in SIZES.items():
        inputs, is_large = make_inputs(*shape), size == "64M"
        calls = {form: partial(forward_backward, form, *inputs) for form in FORMS}
        for form, plain in {COMPILED: EAGER, "AXE": PLAIN, "AXE, torch": PLAIN, "AXE, reference": PLAIN}.items():
            torch.testing.assert_close(calls[form](), calls[plain]())
        for form in ("CTC", "CTC, reference"):  # In float32, torch's own loses three digits.
            torch.testing.assert_close(calls[form](), calls[CTC](), rtol=1e-3, atol=1e-3)
        times = interleaved_times(calls, ROUNDS)
        card.against_best(f"AXE, {size}", times["AXE"], {form: times[form] for form in (EAGER, COMPILED)}, at_most=0.6)
        card.faster("", times["AXE"], PLAIN, times[PLAIN], at_least=2)
        if is_large:
            ours_mb, eager_mb = (in_fresh_process(added_memory_mb, form, shape) for form in ("AXE", EAGER))
            card.memory("", ours_mb, EAGER, eager_mb, at_most=0.4)
            card.costs("with `backend=torch`", times["AXE, torch"], COMPILED, times[COMPILED])
        card.costs("its reference", times["AXE, reference"], PLAIN, times[PLAIN], at_most=1.3)
        card.faster(f"CTC, {size}", times["CTC"], CTC, times[CTC])
        card.costs("its reference", times["CTC, reference"], CTC, times[CTC], at_most=1.3)


if __name__ == "__main__":
    main(run)
