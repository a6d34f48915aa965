"""Scoring a whole split."""

import io
import pickle
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64

from fastexp.engine.build import TaskModule
from fastexp.engine.checked import Checks
from fastexp.engine.data import read_for_evaluation
from fastexp.engine.device import Device
from fastexp.engine.distributed import Ranks
from fastexp.parity.values import as_bytes, as_tensor
from fastexp.protocols import Dataset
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

    def __post_init__(self) -> None:
        self._open = cache(self.dataset.open)

    def score(self, split: str) -> Evaluation | None:
        # The ranks take the batches in turn, and the first alone scores them all, so every row counts once.
        # Kept as they come, small results would pin the heap between each batch's large temporaries, megabytes a batch.
        pickled = io.BytesIO()
        for output in self._infer(split):
            pickle.dump(output if self.device.is_cpu else moved(output, torch.device("cpu")), pickled)
        pickled.seek(0)
        streams = self.ranks.gather(pickled)
        if not self.ranks.is_first:
            return None
        inferred = [pickle.load(streams[k % self.ranks.count]) for k in range(len(self._starts(split)))]
        digest = _digest(inferred)
        with torch.no_grad():
            return Evaluation(*self.task.score(inferred), digest)

    def check(self, split: str, n_batches: int) -> None:
        """Let the checks see the first batches of a split, and score nothing."""
        for _ in self._infer(split, n_batches):
            pass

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
        with self.device.autocast():
            speeds: dict[str, float] = task.time_inference(batch)  # type: ignore[operator]
        task.train()
        return speeds

    def _starts(self, split: str) -> range:
        n_items, size = len(self._open(split)), self.task.eval_batch_size
        return range(0, min(n_items, size * (self.n_batches or n_items)), size)

    @torch.no_grad()
    def _infer(self, split: str, n_batches: int | None = None) -> Iterator[Any]:
        task, starts = self.task, self._starts(split)
        task.eval()
        for number, start in enumerate(starts[self.ranks.rank :: self.ranks.count][:n_batches]):
            indices = np.arange(start, min(start + starts.step, starts.stop))
            with self.checks.checking_evaluation(split, number, indices) if self.checks else nullcontext():
                batch = self.device.move(read_for_evaluation(self._open(split), indices))
                with self.device.autocast():
                    output = task.infer(batch)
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
