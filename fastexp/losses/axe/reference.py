"""Reference AXE: one gather, and then the paper's recurrence under autograd, an anti-diagonal at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences, log_softmax


def axe(logits: Tensor, sentences: Sentences, blank: int, delta: float, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    targets, input_lengths, target_lengths, observed = sentences
    (n_sentences, n_positions, _), n_targets = logits.shape, targets.shape[1]
    log_probs, real = log_softmax(logits, input_lengths)
    ids = F.pad(targets, (1, 0), value=blank)
    costs = -log_probs.gather(-1, ids[:, None].expand(-1, n_positions, -1))  # (B, M, 1 + N): e(j), then each c(i, j)
    i = torch.arange(n_targets + 1, device=logits.device)
    if observed is not None:
        is_own_position = torch.arange(1, n_positions + 1, device=logits.device)[:, None] == i
        costs = costs.masked_fill(F.pad(observed, (1, 0))[:, None] & is_own_position, 0)

    # Anti-diagonal d holds A(i, d - i) for each i, and infinity outside the table.
    j = torch.arange(1, n_positions + n_targets + 1, device=logits.device)[:, None] - i
    position = (j - 1).clamp(0, n_positions - 1)
    nowhere = costs.new_full((n_sentences, n_targets + 1), torch.inf)
    diagonals = [nowhere, nowhere.masked_fill(i == 0, 0)]
    for token_cost, blank_cost in zip(costs[:, position, i].unbind(1), costs[:, position, 0].unbind(1), strict=True):
        corner, above = (F.pad(diagonal[:, :-1], (1, 0), value=torch.inf) for diagonal in diagonals[-2:])
        moves = torch.stack([corner + token_cost, diagonals[-1] + blank_cost, above + delta * token_cost])
        diagonals.append(moves.min(0).values)  # A tie goes to the first move. amin() would split the gradient.
    sentence = torch.arange(n_sentences, device=logits.device)
    losses = torch.stack(diagonals[1:])[input_lengths + target_lengths, sentence, target_lengths]

    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses
