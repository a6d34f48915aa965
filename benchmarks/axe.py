"""AXE, forward and backward, beside its floor (cross entropy) and the best form that plain autograd allows."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import in_fresh_process, interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.losses import axe_loss
from fastexp.support.memory import own_peak_rss_mb

SIZES = {"small": (32, 32, 8_000), "large": (32, 64, 32_000)}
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


def fastexp_axe(logits: Tensor, targets: Tensor, **options: str) -> Tensor:
    (n_sentences, n_positions, _), n_targets = logits.shape, targets.shape[1]
    lengths = [n_positions] * n_sentences, [n_targets] * n_sentences
    return axe_loss(logits, targets, *lengths, reduction="sum", **options)  # type: ignore[arg-type]


FORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross entropy": cross_entropy,
    "one gather, then autograd": gather_once,
    "torch": partial(fastexp_axe, backend="torch"),
    "numba": fastexp_axe,
    "the reference": partial(fastexp_axe, impl="reference"),
}
FLOOR, RIVAL, _, OURS, REFERENCE = FORMS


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
        inputs = make_inputs(*shape)
        forms = [form for form in FORMS if form != REFERENCE or size == "small"]  # It takes half a minute a call there.
        for form in forms[2:]:
            torch.testing.assert_close(forward_backward(form, *inputs), forward_backward(RIVAL, *inputs))
        times = interleaved_times({form: partial(forward_backward, form, *inputs) for form in forms}, ROUNDS)
        ours_mb, floor_mb = (in_fresh_process(added_memory_mb, form, shape) for form in (OURS, FLOOR))
        card.costs(f"AXE, {size}", times[OURS], FLOOR, times[FLOOR], at_most=0.8 if size == "small" else 0.5)
        card.memory("", ours_mb, FLOOR, floor_mb, at_most=0.4)
        card.faster("", times[OURS], RIVAL, times[RIVAL], at_least=2)
        if REFERENCE in times:
            card.faster("", times[OURS], REFERENCE, times[REFERENCE])
        card.costs("with `backend=torch`", times["torch"], FLOOR, times[FLOOR])


if __name__ == "__main__":
    main(run)
