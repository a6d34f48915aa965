"""Reference AXE: the paper's recurrence, batched over sentences, one anti-diagonal at a time, under autograd."""

import torch
from torch import Tensor

from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.labels import Sentences, within


def axe(logits: Tensor, sentences: Sentences, blank: int, delta: float, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    targets, input_lengths, target_lengths, observed = sentences
    (n_sentences, n_positions, _), n_targets = logits.shape, targets.shape[1]
    real = within(input_lengths, n_positions)
    log_probs = logits.to(working_dtype(logits)).where(real[..., None], 0).log_softmax(-1)
    blank_costs = -log_probs[..., blank]
    sentence = torch.arange(n_sentences, device=logits.device)

    def token_costs(i: Tensor, j: Tensor) -> Tensor:
        costs = -log_probs[sentence[:, None], j - 1, targets[:, i - 1]]
        return costs if observed is None else costs.masked_fill(observed[:, i - 1] & (i == j), 0)

    table = log_probs.new_zeros(n_sentences, n_targets + 1, n_positions + 1)
    rows = torch.arange(1, n_targets + 1, device=logits.device)
    table[:, 0, 1:] = blank_costs.cumsum(1)
    table[:, 1:, 0] = (delta * token_costs(rows, torch.ones_like(rows))).cumsum(1)
    for diagonal in range(2, n_targets + n_positions + 1):
        i = rows[max(0, diagonal - n_positions - 1) : diagonal - 1]
        j = diagonal - i
        costs = token_costs(i, j)
        align = table[:, i - 1, j - 1] + costs
        skip_prediction = table[:, i, j - 1] + blank_costs[:, j - 1]
        skip_target = table[:, i - 1, j] + delta * costs
        # min(dim) gives a tie to the first move; minimum() and amin() would split the gradient between them.
        table[:, i, j] = torch.stack([align, skip_prediction, skip_target]).min(0).values
    losses = table[sentence, target_lengths, input_lengths]

    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses
