"""CTC's alignments for any device. The states are the targets, with a blank before, between and after them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences, within

IMPOSSIBLE = 1e30
"""Stands for an infinite cost, since the difference of two of those would be NaN."""


def weigh_paths(costs: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
    """A `Solver`: a cost's weight is the posterior probability of using it.

    torch's own CTC runs on the gathered columns, once for each sentence and once for its reverse. Unlike its backward
    pass, that is deterministic on CUDA. The table is small, so it can afford the float64 that long sentences need.
    """
    (n_sentences, n_positions, width), (targets, input_lengths, target_lengths, _) = costs.shape, sentences
    if not n_sentences:
        return costs.new_empty(0), torch.empty_like(costs)
    log_probs = -costs.double().clamp(max=IMPOSSIBLE)
    # Equal neighbours must have one column, or torch would not put a blank between them.
    column = torch.arange(1, width, device=costs.device)
    columns = column.where(targets != F.pad(targets, (1, 0), value=-1)[:, :-1], 0).cummax(1).values
    n_states = 2 * target_lengths + 1
    losses, both = torch.ops.aten._ctc_loss(
        torch.cat([log_probs, _reversed(log_probs, 1, input_lengths)]).transpose(0, 1),
        F.pad(torch.cat([columns, _reversed(columns, 1, target_lengths)]), (0, 1), value=0),
        *torch.stack([input_lengths, target_lengths]).repeat(1, 2).tolist(),
    )
    alphas, betas = F.pad(both, (0, 2 * width - 1 - both.shape[2])).chunk(2)
    betas, losses = _reversed(_reversed(betas, 1, input_lengths), 2, n_states), losses[:n_sentences]

    log_posteriors = alphas + betas - log_probs[..., _columns_of_states(costs)] + losses[:, None, None]
    is_possible = ~(losses >= IMPOSSIBLE)
    is_used = within(input_lengths * is_possible, n_positions)[..., None] & within(n_states, 2 * width - 1)[:, None]
    weights = _by_column(log_posteriors.exp().where(is_used, 0))
    return losses.where(is_possible, torch.inf).to(costs.dtype), weights.to(costs.dtype)


def best_path(costs: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
    """A `Solver` for the Viterbi path: a vector step per position, with no host synchronisation."""
    (n_sentences, n_positions, width), (targets, input_lengths, target_lengths, _) = costs.shape, sentences
    real = within(input_lengths, n_positions)[..., None]
    # An extra, free step into the final blank merges the two end states.
    state_costs = F.pad(costs[..., _columns_of_states(costs)].where(real, 0), (0, 0, 0, 1))
    is_open = torch.ones((n_sentences, 2 * width - 1, 3), dtype=torch.bool, device=costs.device)
    is_open[..., 2] = False
    is_open[:, 3::2, 2] = targets[:, 1:] != targets[:, :-1]

    least = F.pad(costs.new_zeros(n_sentences, 1), (0, 2 * width - 2), value=torch.inf)
    arrivals = []
    for cost in state_costs.unbind(1):
        ways = F.pad(least, (2, 0), value=torch.inf).unfold(1, 3, 1).flip(2)  # staying, stepping and skipping
        arrivals.append(ways.where(is_open, torch.inf).min(2))
        least = arrivals[-1].values + cost
    sentence, state = torch.arange(n_sentences, device=costs.device), 2 * target_lengths
    losses = torch.stack([arrival.values for arrival in arrivals])[input_lengths, sentence, state]

    path = []
    for j in range(n_positions, 0, -1):
        state = state - arrivals[j].indices[sentence, state] * (j <= input_lengths)
        path.append(state)
    is_visited = torch.stack(path[::-1], 1)[..., None] == torch.arange(2 * width - 1, device=costs.device)
    return losses, _by_column((is_visited & real & (losses < torch.inf)[:, None, None]).to(costs.dtype))


def _columns_of_states(costs: Tensor) -> Tensor:
    state = torch.arange(2 * costs.shape[2] - 1, device=costs.device)
    return (state + 1) // 2 * (state % 2)


def _by_column(by_state: Tensor) -> Tensor:
    return torch.cat([by_state[..., ::2].sum(2, keepdim=True), by_state[..., 1::2]], 2)


def _reversed(values: Tensor, dim: int, lengths: Tensor) -> Tensor:
    """Reverse each sentence's first `lengths` entries along `dim`. The others hold anything."""
    places = (lengths[:, None] - 1 - torch.arange(values.shape[dim], device=values.device)).clamp(min=0)
    shape = [size if axis in (0, dim) else 1 for axis, size in enumerate(values.shape)]
    return values.gather(dim, places.view(shape).expand_as(values))
