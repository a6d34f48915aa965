"""AXE's dynamic program and its backtrace for any device: M + N vector steps each, with no host synchronisation."""

import torch
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences


def best_path(costs: Tensor, sentences: Sentences, delta: float) -> tuple[Tensor, Tensor]:
    """The same as `in_numba.best_path`."""
    _, input_lengths, target_lengths, _ = sentences
    totals, skips_prediction, skips_target = _fill(costs, delta)
    n_sentences, n_positions, width = costs.shape
    sentence = torch.arange(n_sentences, device=costs.device)
    weights = costs.new_zeros(n_sentences, n_positions * width)

    i, j = target_lengths, input_lengths
    for _ in range(n_positions + width - 1):
        moving = i + j > 0
        target_skipped = skips_target[i + j, sentence, i]
        prediction_skipped = skips_prediction[i + j, sentence, i] & ~target_skipped
        entry = (j - 1).clamp(min=0) * width + i * ~prediction_skipped
        weight = moving.to(costs.dtype)
        weights.scatter_add_(1, entry[:, None], torch.where(target_skipped, delta * weight, weight)[:, None])
        i = i - (moving & ~prediction_skipped).long()
        j = j - (moving & ~target_skipped).long()
    return totals[input_lengths + target_lengths, sentence, target_lengths], weights.view_as(costs)


def _fill(costs: Tensor, delta: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return A(i, j) and a mask for each skip, all indexed [i + j, sentence, i]. If both are set, the target skip won.

    Entries with j < 0 or j > M are meaningless. The moves on the table's edges are forced, so no path visits them.
    """
    _, n_positions, width = costs.shape
    i = torch.arange(width, device=costs.device)
    j = torch.arange(n_positions + width, device=costs.device)[:, None] - i
    position = (j - 1).clamp(0, n_positions - 1)
    token_costs = costs[:, position, i].transpose(0, 1)
    blank_costs = costs[:, position, 0].transpose(0, 1)

    totals = costs.new_zeros(token_costs.shape)
    skips_prediction = torch.zeros_like(totals, dtype=torch.bool)
    skips_target = torch.zeros_like(skips_prediction)
    for d in range(1, len(totals)):
        align = totals[d - 2].roll(1, -1) + token_costs[d]
        skip_prediction = totals[d - 1] + blank_costs[d]
        skip_target = totals[d - 1].roll(1, -1) + delta * token_costs[d]
        skips_prediction[d] = (skip_prediction < align) | (i == 0)
        best = torch.where(skips_prediction[d], skip_prediction, align)
        skips_target[d] = ((skip_target < best) & (i > 0)) | (i == d)
        totals[d] = torch.where(skips_target[d], skip_target, best)
    return totals, skips_prediction, skips_target
