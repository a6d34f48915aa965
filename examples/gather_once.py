"""`check_pair` on the rewrite that matters most for AXE: python -m examples.gather_once

Indexing the log-probabilities inside the loop is natural, and slow: the backward pass of each indexing builds a
gradient as large as all the logits. Gathering the targets' columns once, before the loop, changes no arithmetic.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp import check_pair

BLANK = 0


def in_the_loop(logits: Tensor, targets: Tensor) -> Tensor:
    costs, sentences = -logits.log_softmax(-1), torch.arange(len(logits))[:, None]
    return cheapest_path(lambda i, j: costs[sentences, j, targets[:, i]], costs[..., BLANK], targets.shape[1])


def once(logits: Tensor, targets: Tensor) -> Tensor:
    ids = F.pad(targets, (0, 1), value=BLANK)
    costs = -logits.log_softmax(-1).gather(-1, ids[:, None].expand(-1, logits.shape[1], -1))
    return cheapest_path(lambda i, j: costs[:, j, i], costs[..., -1], targets.shape[1])


def cheapest_path(cost_of: Callable[[Tensor, Tensor], Tensor], blanks: Tensor, n_targets: int) -> Tensor:
    """AXE's table, an anti-diagonal at a time. `cost_of(i, j)` is the cost of targets i at positions j."""
    (n_sentences, n_positions), rows = blanks.shape, torch.arange(n_targets)
    table = blanks.new_zeros(n_sentences, n_targets + 1, n_positions + 1)
    table[:, 0, 1:] = blanks.cumsum(1)
    table[:, 1:, 0] = cost_of(rows, torch.zeros_like(rows)).cumsum(1)
    for diagonal in range(n_targets + n_positions - 1):
        i = rows[max(diagonal - n_positions + 1, 0) : diagonal + 1]
        j = diagonal - i
        cost = cost_of(i, j)
        moves = [table[:, i, j] + cost, table[:, i + 1, j] + blanks[:, j], table[:, i, j + 1] + cost]
        table[:, i + 1, j + 1] = torch.stack(moves).min(0).values
    return table[:, -1, -1]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(check_pair(in_the_loop, once, (torch.randn(16, 24, 4000), torch.randint(1, 4000, (16, 20)))))
