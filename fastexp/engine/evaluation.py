"""Scoring a whole split."""

import io
import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64

from fastexp.engine.loader import read_for_evaluation
from fastexp.engine.step import Stepper
from fastexp.parity.values import as_bytes, as_tensor
from fastexp.protocols import Split
from fastexp.support.trees import leaves, map_leaves


class Evaluation(NamedTuple):
    """The task's `Scores`, and a digest of all that the model inferred. Equal metrics do not show equal outputs."""

    values: dict[str, float]
    signatures: dict[str, str]
    digest: str


def evaluate(step: Stepper, name: str, split: Split) -> Evaluation | None:
    """The ranks take the batches in turn, and the first scores them all, so every row counts once."""
    task, ranks = step.parts.task, step.ranks
    # Kept as they come, small results would pin the heap between each batch's large temporaries, megabytes a batch.
    pickled = io.BytesIO()
    for output in _infer(step, name, split):
        pickle.dump(map_leaves(torch.Tensor, torch.Tensor.cpu, output) if step.device.is_cuda else output, pickled)
    pickled.seek(0)
    streams = ranks.gather(pickled)
    if not ranks.is_first:
        return None
    inferred = [pickle.load(streams[k % ranks.count]) for k in range(-(-len(split) // task.eval_batch_size))]
    digest = _digest(inferred)
    with torch.no_grad():
        return Evaluation(*task.score(inferred), digest)


def check_evaluation(step: Stepper, name: str, split: Split, n_batches: int) -> None:
    """Let the checks see the first batches of a split, and score nothing."""
    for _ in _infer(step, name, split, n_batches):
        pass


@torch.no_grad()
def _infer(step: Stepper, name: str, split: Split, n_batches: int | None = None) -> Iterator[Any]:
    task, device, ranks = step.parts.task, step.device, step.ranks
    task.eval()
    starts = range(0, len(split), task.eval_batch_size)[ranks.rank :: ranks.count]
    for number, start in enumerate(islice(starts, n_batches)):
        indices = np.arange(start, min(start + task.eval_batch_size, len(split)))
        with step.checks.checking_evaluation(name, number, indices):
            batch = device.move(read_for_evaluation(split, indices))
            with device.autocast():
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
