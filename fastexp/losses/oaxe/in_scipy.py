"""OaXE's matching, solved by SciPy. The costs of a whole batch are copied to the host at once."""

import math

import numpy as np
import torch
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences

LARGEST_COST = 1e9
"""Replaces NaN and infinity, which SciPy refuses, in the matching only. They still reach the loss."""


def best_matching(costs: Tensor, sentences: Sentences, max_cost: float = math.inf) -> tuple[Tensor, Tensor]:
    """A `Solver`. It ignores the blank's column, and drops matches that cost more than `max_cost`."""
    from scipy.optimize import linear_sum_assignment  # The import takes a third of a second.

    tables = costs.nan_to_num(LARGEST_COST, LARGEST_COST).cpu().numpy()
    is_match = np.zeros(costs.shape, bool)
    for table, matches, n in zip(tables[..., 1:], is_match[..., 1:], sentences.target_lengths.tolist(), strict=True):
        matches[linear_sum_assignment(table[:n, :n])] = True
    is_paid = torch.from_numpy(is_match).to(costs.device) & ~(costs > max_cost)
    return costs.where(is_paid, 0).sum((1, 2)), is_paid.to(costs.dtype)
