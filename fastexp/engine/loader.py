"""Reading the batch of each draw, here or in worker processes."""

from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fastexp.engine.draws import Draw
from fastexp.engine.seeds import Stream, row_seeds, seed_generators
from fastexp.protocols import Split
from fastexp.support.errors import InputError


def read_batch(split: Split, seed: int, draw: Draw) -> Any:
    seed_generators(seed, Stream.ROWS, draw.step)
    return split.read(draw.indices, row_seeds(seed, Stream.ROWS, draw.step, len(draw.indices)))


def load(split: Split, seed: int, draws: Iterable[Draw], workers: int) -> Generator[tuple[Draw, Any], None, None]:
    """The same batches, in the same order, with any number of workers. Those live through all epochs."""
    if not workers:
        yield from ((draw, read_batch(split, seed, draw)) for draw in draws)
        return
    loader = DataLoader(
        _Reader(split, seed),
        batch_size=None,
        sampler=draws,
        num_workers=workers,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # Otherwise it draws from the global one.
    )
    for item in loader:
        if isinstance(item, InputError):
            raise item
        yield item


class _Reader(Dataset[Any]):
    def __init__(self, split: Split, seed: int) -> None:
        self.split, self.seed = split, seed

    def __getitem__(self, draw: Draw) -> tuple[Draw, Any] | InputError:
        try:
            return draw, read_batch(self.split, self.seed, draw)
        except InputError as error:  # If it were raised, the DataLoader would put a traceback into its message.
            return error


def _unchanged(item: Any) -> Any:
    return item
