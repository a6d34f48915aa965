"""CTC's forward-backward algorithm, compiled for the CPU.

The states are the targets with a blank before, between and after them. A state is reached from itself, from the
previous state, or from the previous target. The forward pass records in `shares` the fraction of a state's probability
that came by each transition. The backward pass propagates weights along those fractions, with no further exponential.
An extra, free step into the final blank merges the two end states.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import kernel
from fastexp.kernels.threads import in_parts
from fastexp.losses.sequences import Sentences

Floats = NDArray[np.float64]
WORK_PER_STATE = 16


def weigh_paths(costs: Tensor, sentences: Sentences, only_best: bool) -> tuple[Tensor, Tensor]:
    """Return the losses, and each cost's posterior probability. `only_best` keeps just the best path."""
    losses, weights = costs.new_empty(len(costs)), torch.zeros_like(costs)
    targets, input_lengths, target_lengths = (
        labels.contiguous().numpy() for labels in (sentences.targets, sentences.input_lengths, sentences.target_lengths)
    )
    n_states = 2 * costs.shape[2] - 1
    arrays = costs.numpy(), targets, input_lengths, target_lengths, losses.numpy(), weights.numpy()

    def weigh(start: int, stop: int) -> None:
        scratch = np.empty((costs.shape[1] + 1, n_states, 3)), np.empty(n_states + 2)
        _weigh(only_best, *scratch, *(array[start:stop] for array in arrays))

    in_parts(weigh, len(costs), WORK_PER_STATE * costs.shape[1] * n_states)
    return losses, weights


@kernel
def _weigh(
    only_best: bool,
    shares: Floats,
    states: Floats,  # log-probabilities going forward, and weights going back
    costs: NDArray[Any],
    targets: NDArray[np.int64],
    input_lengths: NDArray[np.int64],
    target_lengths: NDArray[np.int64],
    losses: NDArray[Any],
    weights: NDArray[Any],
) -> None:
    for b in range(len(costs)):
        m, last = input_lengths[b], 2 * target_lengths[b]
        states[:] = -np.inf
        states[0] = 0
        for j in range(m + 1):
            for s in range(min(last, 2 * j + 1), max(last - 2 * (m - j) - 1, 0) - 1, -1):
                may_skip = s % 2 == 1 and s > 1 and targets[b, s // 2] != targets[b, s // 2 - 1]
                step, skip = states[s - 1] if s else -np.inf, states[s - 2] if may_skip else -np.inf
                states[s] = _merge(states[s], step, skip, only_best, shares[j, s])
                if j < m:
                    states[s] -= costs[b, j, (s + 1) // 2 * (s % 2)]
        losses[b] = -states[last]

        is_possible = states[last] > -np.inf
        states[:] = 0
        states[last] = is_possible
        for j in range(m, -1, -1):
            for s in range(last + 1):
                weight, states[s] = states[s], 0
                if weight > 0:
                    if j < m:
                        weights[b, j, (s + 1) // 2 * (s % 2)] += weight
                    for way in range(min(s, 2) + 1):
                        states[s - way] += weight * shares[j, s, way]


@kernel
def _merge(stay: float, step: float, skip: float, only_best: bool, shares: Floats) -> float:
    """Return the log-sum-exp of three transitions, or their maximum, and write each one's fraction to `shares`."""
    if math.isnan(stay + step + skip):
        return np.nan
    peak = max(stay, step, skip)
    if only_best or peak == -np.inf:
        shares[:] = 0
        shares[0 if stay == peak else 1 if step == peak else 2] = 1
        return peak
    a, b, c = _exp(stay - peak), _exp(step - peak), _exp(skip - peak)
    total = a + b + c
    shares[0], shares[1], shares[2] = a / total, b / total, c / total
    return peak + math.log(total)


@kernel
def _exp(value: float) -> float:
    """Skip `exp` for the two common values: 0 (the largest transition) and -inf (an impossible one)."""
    return 1.0 if value == 0 else 0.0 if value == -np.inf else math.exp(value)
