"""A loss in three stages: gather the costs from the logits, solve the alignment, and write the gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastexp.losses.sentences.form import PEAK, SHARE, TOTAL, WEIGHTS, Form, empty_state
from fastexp.losses.sentences.in_torch import score, write_gradient
from fastexp.losses.sentences.labels import Sentences, within

Solver = Callable[[Tensor, Sentences], tuple[Tensor, Tensor]]
"""Maps (B, M, N + 1) costs, with the blank in column 0, to the (B,) losses and the weight of each cost."""


@dataclass(frozen=True, kw_only=True)
class Gathered(Form):
    solver: Solver
    backend: str

    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
        state, smoothing = empty_state(logits, sentences.targets), self.label_smoothing
        real = within(sentences.input_lengths, logits.shape[1])
        score_logits, _ = self._passes(logits)
        costs, uniform_costs = score_logits(
            logits, self.ids(sentences.targets), real, state[..., PEAK], state[..., TOTAL], smooths=smoothing > 0
        )
        _clear_observed(costs, sentences.observed)
        losses, weights = self.solver(costs, sentences)
        _clear_observed(weights, sentences.observed)
        if smoothing:
            losses = (1 - smoothing) * losses + smoothing * uniform_costs.where(real, 0).sum(1)
        if (scored := self.scored(sentences)) is not None:
            losses, real = losses.where(scored, 0), real & scored[:, None]
        state[..., SHARE], state[..., WEIGHTS:] = real, weights
        return losses, state

    def write_gradient(self, logits: Tensor, targets: Tensor, state: Tensor, upstream: Tensor, out: Tensor) -> None:
        ids = self.ids(targets).clamp_(0, logits.shape[2] - 1)  # Padding has the weight 0, so any valid id will do.
        _, write = self._passes(logits)
        write(logits, ids, state, upstream, self.label_smoothing, out)

    def _passes(self, logits: Tensor) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return the two functions that pass over the logits. The compiled ones are for contiguous float32 rows."""
        if self.backend == "numba" and logits.dtype == torch.float32 and logits.stride(2) == 1 and logits.numel():
            from fastexp.losses.sentences import in_numba

            return in_numba.score, in_numba.write_gradient
        return score, write_gradient


def _clear_observed(table: Tensor, observed: Tensor | None) -> None:
    """Zero the entry of target i at position i, wherever that target was shown."""
    if observed is not None:
        diagonal = table.diagonal(offset=1, dim1=1, dim2=2)
        diagonal.masked_fill_(observed[:, : diagonal.shape[1]], 0)
