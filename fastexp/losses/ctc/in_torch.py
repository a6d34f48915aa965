"""CTC's forward-backward algorithm for any device: a vector step per position, with no host synchronisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences, within


def weigh_paths(costs: Tensor, sentences: Sentences, only_best: bool) -> tuple[Tensor, Tensor]:
    """The same as `in_numba.weigh_paths`, which explains it."""
    (n_sentences, n_positions, width), (targets, input_lengths, target_lengths, _) = costs.shape, sentences
    state = torch.arange(2 * width - 1, device=costs.device)
    real = within(input_lengths, n_positions)[..., None]
    state_costs = F.pad(costs[..., (state + 1) // 2 * (state % 2)].where(real, 0), (0, 0, 0, 1)).double()
    is_open = torch.ones((n_sentences, len(state), 3), dtype=torch.bool, device=costs.device)
    is_open[..., 2] = False
    is_open[:, 3::2, 2] = targets[:, 1:] != targets[:, :-1]

    log_probs, arrivals, totals = (state == 0).double().log().expand(n_sentences, -1), [], []
    for cost in state_costs.unbind(1):
        arrivals.append(F.pad(log_probs, (2, 0), value=-torch.inf).unfold(1, 3, 1).flip(2).where(is_open, -torch.inf))
        totals.append(arrivals[-1].amax(2) if only_best else arrivals[-1].logsumexp(2))
        log_probs = totals[-1] - cost
    ways = torch.stack(arrivals)
    is_first_best = ways.argmax(3, keepdim=True) == torch.arange(3, device=costs.device)
    shares = is_first_best.double() if only_best else ways.softmax(3).nan_to_num()
    end = input_lengths, torch.arange(n_sentences, device=costs.device), 2 * target_lengths
    losses = -torch.stack(totals)[end]

    paid = shares.new_zeros(shares.shape[:3])
    paid[end] = (losses < torch.inf).double()
    for j in range(n_positions, 0, -1):
        handed_on = paid[j, ..., None] * shares[j]
        for way in range(3):
            paid[j - 1, :, : max(len(state) - way, 0)] += handed_on[:, way:, way]
    paid = paid[:-1].transpose(0, 1).where(real, 0)
    weights = torch.cat([paid[..., ::2].sum(2, keepdim=True), paid[..., 1::2]], 2)
    return losses.to(costs.dtype), weights.to(costs.dtype)
