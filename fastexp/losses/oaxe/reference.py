"""Reference OaXE, as in the paper: match each sentence, then take the cross entropy of the reordered targets."""

import torch
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences, log_softmax

IMPOSSIBLE = -1e9


def oaxe(logits: Tensor, sentences: Sentences, truncation: float, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    from scipy.optimize import linear_sum_assignment

    log_probs, real = log_softmax(logits, sentences.input_lengths)

    reordered = torch.zeros_like(real, dtype=torch.long)
    for b, n in enumerate(sentences.target_lengths.tolist()):
        targets = sentences.targets[b, :n]
        table = log_probs.detach()[b, :n, targets].nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE)
        reordered[b, :n] = targets[linear_sum_assignment(table.cpu().numpy(), maximize=True)[1]]

    matched = log_probs.gather(-1, reordered[..., None])[..., 0]
    losses = -matched.where(real & ~(matched.exp() < truncation), 0).sum(1)
    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses
