"""The targets and lengths of a batch of sentences, their validation, and the loss reductions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastexp.losses.precision import working_dtype
from fastexp.support.errors import ArgumentError, check_range

Lengths = Tensor | Sequence[int]
Reduction = Literal["mean", "sentence_mean", "sum", "none"]
OUT_OF_RANGE = "A target or a length is out of range. Outside a graph, validate=True names it."


class Sentences(NamedTuple):
    """The labels of a batch, on the device of the logits."""

    targets: Tensor  # (B, N) int64
    input_lengths: Tensor  # (B,) int64
    target_lengths: Tensor  # (B,) int64
    observed: Tensor | None  # (B, N) bool

    def rows(self, which: slice) -> "Sentences":
        observed = None if self.observed is None else self.observed[which]
        return Sentences(self.targets[which], self.input_lengths[which], self.target_lengths[which], observed)


class Rule(NamedTuple):
    name: str
    values: Tensor
    broken: Tensor
    reason: str


def within(lengths: Tensor, width: int) -> Tensor:
    """(B, width) mask that is true before each sentence's end."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def log_softmax(logits: Tensor, input_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For the references: the log-probabilities, and which positions are real. Padding may hold NaN or infinity."""
    real, logits = within(input_lengths, logits.shape[1]), logits.to(working_dtype(logits))
    # Masking takes two more passes over the logits, which is too dear for a baseline to pay without need.
    if not can_read(real) or not logits.detach()[~real].sum().isfinite():
        logits = logits.where(real[..., None], 0)
    return logits.log_softmax(-1), real


def as_sentences(
    logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, observed: Tensor | None = None
) -> Sentences:
    """Check the shapes and dtypes of the labels, and bundle them. `check_values` checks their values."""
    if logits.ndim != 3 or not logits.is_floating_point():
        raise ArgumentError(f"logits must be floats of shape (B, M, V), not {logits.dtype} {tuple(logits.shape)}.")
    targets = _integers("targets", targets, logits, ndim=2)
    if observed is not None and (observed.dtype != torch.bool or observed.shape != targets.shape):
        raise ArgumentError(
            f"observed must be booleans of the shape of targets, {tuple(targets.shape)}, "
            f"not {observed.dtype} {tuple(observed.shape)}."
        )
    return Sentences(
        targets,
        _integers("input_lengths", input_lengths, logits, ndim=1),
        _integers("target_lengths", target_lengths, logits, ndim=1),
        None if observed is None else observed.to(logits.device),
    )


def check_values(
    shape: Sequence[int], sentences: Sentences, *further: Rule, blank: int | None, validate: bool
) -> Sentences:
    """Check ids and lengths, and set padded targets to 0. Without a `blank`, the two lengths must be equal."""
    (_, n_positions, vocab_size), (targets, input_lengths, target_lengths, _) = shape, sentences
    check_range("blank", blank, at_least=0, below=vocab_size)
    n_targets = targets.shape[1]
    real = within(target_lengths, n_targets)
    rules = [
        Rule(
            "input_lengths",
            input_lengths,
            (input_lengths < 1) | (input_lengths > n_positions),
            f"it must lie between 1 and the {n_positions} positions of logits",
        ),
        Rule(
            "target_lengths",
            target_lengths,
            (target_lengths < 0) | (target_lengths > n_targets),
            f"it must lie between 0 and the {n_targets} columns of targets",
        ),
    ]
    targets = targets.where(real, 0)
    outside = (targets < 0) | (targets >= vocab_size)
    rules.append(Rule("targets", targets, outside, f"the vocabulary has the ids 0 to {vocab_size - 1}"))
    if blank is None:
        reason = "input_lengths must equal target_lengths, since this loss has no blank, unlike AXE and CTC"
        rules.append(Rule("input_lengths", input_lengths, input_lengths != target_lengths, reason))
    else:
        is_blank = real & (targets == blank)
        rules.append(Rule("targets", targets, is_blank, "that is the blank, which is never a target"))
    _enforce([*rules, *further], validate)
    return sentences._replace(targets=targets)


def divisor(target_lengths: Tensor, reduction: Reduction, scored: Tensor | None = None) -> Tensor | int:
    """What divides the sum of the `scored` sentences' losses. "mean" is per target, the scale of cross entropy."""
    if reduction == "mean":
        return (target_lengths if scored is None else target_lengths * scored).sum().clamp(min=1)
    if reduction == "sentence_mean":
        return max(len(target_lengths), 1) if scored is None else scored.sum().clamp(min=1)
    return 1


def reduce(losses: Tensor, target_lengths: Tensor, reduction: Reduction, scored: Tensor | None = None) -> Tensor:
    return losses if reduction == "none" else losses.sum() / divisor(target_lengths, reduction, scored)


def can_read(flag: Tensor) -> bool:
    """Whether the host can wait for a value now. It cannot while a graph is being compiled or captured."""
    return not torch.compiler.is_compiling() and not (flag.is_cuda and torch.cuda.is_current_stream_capturing())


def _integers(name: str, values: Lengths, logits: Tensor, ndim: int) -> Tensor:
    values = torch.as_tensor(values, device=logits.device)
    if values.numel() and (values.is_floating_point() or values.dtype == torch.bool):
        raise ArgumentError(f"{name} must be integers, not {values.dtype}.")
    if values.ndim != ndim or len(values) != len(logits):
        expected = f"({len(logits)}, N)" if ndim == 2 else f"({len(logits)},)"
        raise ArgumentError(f"{name} must have shape {expected} to match logits, not {tuple(values.shape)}.")
    return values.long()


def _enforce(rules: list[Rule], validate: bool) -> None:
    """Raise for the first broken rule, which synchronises with a GPU once. Without `validate`, assert on the device."""
    any_broken = torch.cat([rule.broken.flatten() for rule in rules]).any()
    if not (validate and can_read(any_broken)):
        torch._assert_async(~any_broken, OUT_OF_RANGE)
    elif any_broken:
        name, values, broken, reason = next(rule for rule in rules if rule.broken.any())
        where = broken.nonzero()[0].tolist()
        raise ArgumentError(f"{name}{where} is {values[tuple(where)].item()}: {reason}.")
