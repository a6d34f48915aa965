"""Scoring a whole split."""

import io
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64

from fastexp.engine.build import TaskModule
from fastexp.engine.checked import Checks
from fastexp.engine.data import read_for_evaluation
from fastexp.engine.device import Device
from fastexp.engine.distributed import Ranks, noticing_loss
from fastexp.engine.sharding import Sharding
from fastexp.parity.values import as_bytes, as_tensor
from fastexp.protocols import Dataset, SplitMembers
from fastexp.support.devices import moved
from fastexp.support.trees import leaves


class Evaluation(NamedTuple):
    """The task's `Scores`, and a digest of all that the model inferred. Equal metrics do not show equal outputs."""

    values: dict[str, float]
    signatures: dict[str, str]
    digest: str


@dataclass
class Evaluator:
    task: TaskModule
    dataset: Dataset
    device: Device
    ranks: Ranks
    checks: Checks | None
    n_batches: int | None = None
    """The most batches of a split that count."""
    sharding: Sharding | None = None

    def __post_init__(self) -> None:
        self._open = cache(self.dataset.open)

    def score(self, split: str) -> Evaluation | None:
        inferred = self.inferred(split)
        if not self.ranks.is_first:
            return None
        digest = _digest(inferred)
        with torch.no_grad():
            return Evaluation(*self.task.score(inferred), digest)

    def inferred(self, split: str, n_batches: int | None = None) -> list[Any]:
        """Return what the task infers for each batch, on the first rank. The ranks take the batches in turn."""
        # Kept as they come, small results would pin the heap between each batch's large temporaries, megabytes a batch.
        pickled = io.BytesIO()
        starts = self._starts(split)[:n_batches]
        with noticing_loss(), self._gathered() as takes_turns:
            for output in self._infer(split, starts, takes_turns):
                pickle.dump(output if self.device.is_cpu else moved(output, torch.device("cpu")), pickled)
        pickled.seek(0)
        streams = self.ranks.gather(pickled)
        return [pickle.load(streams[k % self.ranks.count]) for k in range(len(starts))] if self.ranks.is_first else []

    def _gathered(self) -> AbstractContextManager[bool]:
        return self.sharding.evaluating() if self.sharding else nullcontext(True)

    def check_data(self, split: str) -> None:
        """Let the checks compare every batch of a split that the two sides of the dataset give."""
        starts = self._starts(split)
        assert self.checks
        for start in starts:
            with self.checks.checking_evaluation(split, 0, np.arange(start, min(start + starts.step, starts.stop))):
                pass

    @torch.no_grad()
    def time(self, split: str) -> dict[str, float]:
        """Have the task time its inference on the first batch of a split."""
        task, starts = self.task.eval(), self._starts(split)
        batch = self.device.move(read_for_evaluation(self._open(split), np.arange(min(starts.step, starts.stop))))
        with self._gathered(), self.device.autocast():
            speeds: dict[str, float] = task.time_inference(batch)  # type: ignore[operator]
        task.train()
        return speeds

    def _starts(self, split: str) -> range:
        n_items, size = len(self._open(split)), self.task.eval_batch_size
        return range(0, min(n_items, size * (self.n_batches or n_items)), size)

    @torch.no_grad()
    def _infer(self, split: str, starts: range, takes_turns: bool) -> Iterator[Any]:
        task, own = self.task, starts[self.ranks.rank :: self.ranks.count]
        task.eval()
        run = list(own if takes_turns else starts)
        if self.sharding and self.sharding.tables:  # Each look-up takes all ranks.
            run += [-1] * (len(starts[:: self.ranks.count]) - len(run))
        items = self._open(split)

        def indices_of(start: int) -> NDArray[np.int64]:
            return np.arange(max(start, 0), min(max(start, 0) + starts.step, len(items)))

        prefetching = SplitMembers(items).prefetching
        for number, start in enumerate(prefetching(run, indices_of, 1 / self.ranks.count, 0) if prefetching else run):
            indices = indices_of(start)
            with self.checks.checking_evaluation(split, number, indices) if self.checks else nullcontext():
                batch = self.device.move(read_for_evaluation(items, indices))
                with self.device.autocast():
                    output = task.infer(batch)
            if start in own:
                yield output
        task.train()


def _digest(inferred: list[Any]) -> str:
    digest = xxh3_64()
    for _, leaf in leaves(inferred):
        if isinstance(leaf, torch.Tensor | np.ndarray) and (tensor := as_tensor(leaf)) is not None:
            digest.update(as_bytes(tensor))
        else:
            digest.update(pickle.dumps(leaf))
    return digest.hexdigest()
