"""Batches of sentences of similar length, under a token budget."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from fastexp.protocols import Side
from fastexp.samplers.base import EpochSampler
from fastexp.samplers.token_budget.in_numpy import OptimizedBatcher
from fastexp.samplers.token_budget.limits import Limits
from fastexp.samplers.token_budget.reference import ReferenceBatcher
from fastexp.support.errors import ArgumentError, check_choice, check_range


class TokenBudgetSampler(EpochSampler):
    """Yields batches of similar length under a token budget, as fairseq does, but builds them anew in each epoch.

    Items are shuffled, sorted by length, and packed in that order; then the batches are shuffled. So items of equal
    lengths change batches from epoch to epoch, while the number of batches stays the same.

    Args:
        lengths: (N,) or (N, K) integer lengths in tokens, such as source and target. Column 0 is the main sort key.
        max_tokens: The most tokens in a padded batch: its number of items times its largest length in any column.
        max_sentences: The most items in a batch. None sets no limit.
        multiple: A full batch with at least this many items is rounded down to a multiple of it.
        seed: The random seed. Together with the epoch, it determines the batches.
        impl: "reference" (plain Python) or "optimized" (NumPy). Both give identical batches.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        max_sentences: int | None = None,
        multiple: int = 8,
        seed: int = 0,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(seed)
        check_range("max_tokens", max_tokens, at_least=1)
        check_range("max_sentences", max_sentences, at_least=1)
        check_range("multiple", multiple, at_least=1)
        check_choice("impl", impl, get_args(Side))
        table = np.asarray(lengths)
        if table.ndim not in (1, 2) or not table.size or table.dtype.kind not in "iu" or table.min() < 0:
            raise ArgumentError("lengths must be non-negative integers of shape (N,) or (N, K), and not empty.")
        table = table.reshape(len(table), -1)
        if (longest := int(table.max())) > max_tokens:
            raise ArgumentError(
                f"max_tokens is {max_tokens}, but item {table.max(1).argmax()} alone has {longest} tokens. "
                f"Raise it to at least {longest}, or leave out the long items."
            )

        limits = Limits(max_tokens, max_sentences or len(table), multiple)
        self._n_items = len(table)
        self._batcher = ReferenceBatcher(table, limits) if impl == "reference" else OptimizedBatcher(table, limits)
        self.backend_used = "python" if impl == "reference" else "numpy"

    def __len__(self) -> int:
        return len(self._batcher)

    def _batches(self, generator: np.random.Generator) -> Iterator[list[int]]:
        return self._batcher.batches(generator.permutation(self._n_items), generator.permutation(len(self)))
