"""Batch samplers. Each is a `batch_sampler` for a DataLoader, whose batches follow from its seed and `set_epoch`."""

from fastexp.samplers.balanced import BalancedSampler
from fastexp.samplers.batch_shuffle import BatchShuffleSampler
from fastexp.samplers.block_shuffle import BlockShuffleSampler
from fastexp.samplers.sequential import SequentialSampler
from fastexp.samplers.shuffle import ShuffleSampler
from fastexp.samplers.token_budget import TokenBudgetSampler

__all__ = [
    "BalancedSampler",
    "BatchShuffleSampler",
    "BlockShuffleSampler",
    "SequentialSampler",
    "ShuffleSampler",
    "TokenBudgetSampler",
]
