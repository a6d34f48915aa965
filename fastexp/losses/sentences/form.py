"""What an optimized AXE, OaXE or CTC does on any backend.

Only the blank's and the targets' log-probabilities matter, so each loss works on (B, M, N + 1) costs. Its solver gives
each cost a weight W, and the gradient at a position is sum(W) * softmax - W. The forward pass keeps only a small state.
The backward pass reads the logits again and writes each element of the gradient once.

Results match the references up to rounding. If two alignments tie within rounding, either may be chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.labels import Reduction, Sentences, check_values, divisor

NOWHERE = -100
PEAK, TOTAL, SHARE, WEIGHTS = STATE_COLUMNS = range(4)
"""The columns of a position's state: max(logits), sum(exp(logits - max)), the factor of its gradient, which is 0 for
padding, and from there on the weights of the blank and of each target."""


class Alignment(NamedTuple):
    """Both fields hold -100 on padding, and throughout a sentence that has no alignment."""

    tokens: Tensor
    """(B, M): the token that each position should predict: the blank, or its first target."""
    positions: Tensor
    """(B, N): the first position that predicts each target."""


@dataclass(frozen=True, kw_only=True)
class Form(ABC):
    blank: int | None
    label_smoothing: float
    validate: bool

    @abstractmethod
    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
        """Return the (B,) losses and the state, for labels that have been `checked`."""

    @abstractmethod
    def write_gradient(self, logits: Tensor, targets: Tensor, state: Tensor, upstream: Tensor, out: Tensor) -> None:
        """`upstream` is (B,). `out` is contiguous, and may be `logits` itself. Padded targets may hold anything."""

    def checked(self, shape: Sequence[int], sentences: Sentences) -> Sentences:
        return check_values(shape, sentences, blank=self.blank, validate=self.validate)

    def scored(self, sentences: Sentences) -> Tensor | None:
        """Which sentences count. None means all."""
        return None

    def divisor(self, sentences: Sentences, reduction: Reduction) -> Tensor | int:
        return divisor(sentences.target_lengths, reduction, self.scored(sentences))

    def forward(self, logits: Tensor, sentences: Sentences, reduction: Reduction) -> tuple[Tensor, Tensor]:
        """Return the reduced loss, and the state of its gradient."""
        losses, state = self.solve(logits, self.checked(logits.shape, sentences))
        if reduction == "none":
            return losses, state
        count = self.divisor(sentences, reduction)
        state[..., SHARE] /= count
        return losses.sum() / count, state

    def align(self, logits: Tensor, sentences: Sentences) -> Alignment:
        is_used = self.forward(logits, sentences, "none")[1][..., WEIGHTS:] > 0
        (has_token, entry), (has_position, position) = is_used.max(2), is_used.max(1)
        tokens = self.ids(sentences.targets).gather(1, entry).where(has_token, NOWHERE)
        return Alignment(tokens, position[:, 1:].where(has_position[:, 1:], NOWHERE).contiguous())

    def ids(self, targets: Tensor) -> Tensor:
        return F.pad(targets, (1, 0), value=self.blank or 0)


def empty_state(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.new_empty((*logits.shape[:2], WEIGHTS + 1 + targets.shape[1]), dtype=working_dtype(logits))
