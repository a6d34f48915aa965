"""Reference CTC: `torch.nn.functional.ctc_loss`."""

import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.labels import Sentences, within


def ctc(logits: Tensor, sentences: Sentences, blank: int, label_smoothing: float) -> Tensor:
    """Return the (B,) losses."""
    targets, input_lengths, target_lengths, _ = sentences
    real = within(input_lengths, logits.shape[1])
    log_probs = logits.to(working_dtype(logits)).where(real[..., None], 0).log_softmax(-1)
    if not len(logits):  # torch refuses an empty batch.
        return log_probs.sum((1, 2))
    # In float32, torch's gradient is off by 1e-3 at 200 targets, which a check would blame on the optimized code.
    exact = log_probs.transpose(0, 1).double()
    losses = F.ctc_loss(exact, targets, input_lengths, target_lengths, blank, reduction="none").to(log_probs.dtype)
    if label_smoothing:
        uniform_costs = -log_probs.mean(-1).where(real, 0).sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_costs
    return losses
