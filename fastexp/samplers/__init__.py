"""Batch samplers, usable as a DataLoader's `batch_sampler`. Their batches depend only on the seed and the epoch."""

from fastexp.samplers.balanced import BalancedSampler
from fastexp.samplers.category_balanced import CategoryBalancedSampler
from fastexp.samplers.shuffles import BatchShuffleSampler, BlockShuffleSampler, SequentialSampler, ShuffleSampler
from fastexp.samplers.token_budget import TokenBudgetSampler

__all__ = [
    "BalancedSampler",
    "BatchShuffleSampler",
    "BlockShuffleSampler",
    "CategoryBalancedSampler",
    "SequentialSampler",
    "ShuffleSampler",
    "TokenBudgetSampler",
]
