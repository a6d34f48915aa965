"""A user's own translation parts: one right rewrite, and some whose optimized side has a bug."""

import torch
import torch.nn.functional as F
from torch import nn

from fastexp.losses import axe_loss
from fastexp.models import NATransformer
from fastexp.samplers import TokenBudgetSampler


class PlainCrossEntropy:
    """Right, and not even a module."""

    def __init__(self, impl):
        self.impl = impl

    def __call__(self, logits, targets, input_lengths, target_lengths):
        real = torch.arange(targets.shape[1], device=targets.device) < target_lengths[:, None]
        logits, targets = logits[real].float(), targets[real]
        if self.impl == "reference":
            return F.cross_entropy(logits, targets)
        return (logits.logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]).mean()


class LeadingBlanksPayDelta(nn.Module):
    """The bug of the public AXE code: the table's first row is multiplied by delta."""

    def __init__(self, impl, blank, delta):
        super().__init__()
        self.impl, self.blank, self.delta = impl, blank, delta

    def forward(self, logits, targets, input_lengths, target_lengths):
        if self.impl == "reference":
            return axe_loss(logits, targets, input_lengths, target_lengths, blank=self.blank, delta=self.delta)
        ids = F.pad(targets, (1, 0), value=self.blank)[:, None].expand(-1, logits.shape[1], -1)
        costs = -logits.log_softmax(-1).gather(-1, ids)
        sentences = zip(costs.tolist(), input_lengths.tolist(), target_lengths.tolist(), strict=True)
        weights = torch.zeros_like(costs)
        for b, (table, m, n) in enumerate(sentences):
            for j, i, weight in self._best_path(table, m, n):
                weights[b, j, i] += weight
        return (weights * costs).sum() / target_lengths.sum()

    def _best_path(self, costs, m, n):
        best = {(0, 0): (0.0, ())}
        for i, j in ((i, j) for i in range(n + 1) for j in range(m + 1) if i or j):
            moves = [
                ((i - 1, j - 1), (j - 1, i, 1)),
                ((i, j - 1), (j - 1, 0, 1 if i else self.delta)),
                ((i - 1, j), (max(j - 1, 0), i, self.delta)),
            ]
            totals = [(best[cell][0] + w * costs[y][x], cell, (y, x, w)) for cell, (y, x, w) in moves if cell in best]
            total, cell, paid = min(totals, key=lambda option: option[0])
            best[i, j] = total, (*best[cell][1], paid)
        return best[n, m][1]


class LargeGradient(nn.Module):
    """The right value, with a gradient that is 1% too large."""

    def __init__(self, impl):
        super().__init__()
        self.impl = impl

    def forward(self, *arguments):
        loss = axe_loss(*arguments, impl=self.impl)
        return loss if self.impl == "reference" else loss + 0.01 * (loss - loss.detach())


class FaultySampler(TokenBudgetSampler):
    def __init__(self, lengths, seed, impl, fault):
        super().__init__(lengths, 400, seed=seed, impl=impl)
        self.fault = fault if impl == "optimized" else None

    def __iter__(self):
        batches = list(super().__iter__())
        if self.fault == "swap":
            batches[2][0], batches[2][1] = batches[2][1], batches[2][0]
        if self.fault == "outside":
            batches[0][0] = -1
        return iter(batches[:-1] if self.fault == "drop_last" else batches)


class DropoutLeftOn(NATransformer):
    """Decoding calls `decode`, and never `forward`."""

    def __init__(self, vocab_size, max_length, head, impl, **sizes):
        super().__init__(vocab_size, max_length, head=head, **sizes)
        self.impl = impl

    def decode(self, states, *arguments, **options):
        return super().decode(F.dropout(states, 0.1, self.training or self.impl == "optimized"), *arguments, **options)


class WrongHead(nn.Module):
    head = "embedding"


class NeedsLabels:
    def __init__(self, labels): ...
