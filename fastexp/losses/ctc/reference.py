"""Reference CTC: `torch.nn.functional.ctc_loss`."""

import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.sentences.labels import Sentences, log_softmax


def ctc(logits: Tensor, sentences: Sentences, blank: int, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    targets, input_lengths, target_lengths, _ = sentences
    log_probs, real = log_softmax(logits, sentences.input_lengths)
    if not len(logits):  # torch refuses an empty batch.
        return log_probs.sum((1, 2))
    losses = F.ctc_loss(log_probs.transpose(0, 1), targets, input_lengths, target_lengths, blank, reduction="none")
    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses
