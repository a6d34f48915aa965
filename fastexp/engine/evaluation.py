"""Scoring a whole split."""

import io
import pickle

import numpy as np
import torch

from fastexp.engine.device import Device
from fastexp.engine.parts import TaskModule
from fastexp.engine.ranks import Ranks
from fastexp.engine.seeds import Stream, row_seeds, seed_generators
from fastexp.protocols import Scores, Split
from fastexp.support.trees import map_leaves


@torch.no_grad()
def evaluate(task: TaskModule, split: Split, device: Device, ranks: Ranks) -> Scores | None:
    """The ranks take the batches in turn, and the first scores them all, so every row counts once.

    Whatever is random here is the same in every evaluation of every run, at any number of ranks.
    """
    task.eval()
    # Kept as they come, small results would pin the heap between each batch's large temporaries, megabytes a batch.
    inferred, starts = io.BytesIO(), range(0, len(split), task.eval_batch_size)
    for start in starts[ranks.rank :: ranks.count]:
        seed_generators(0, Stream.EVALUATION, start)
        indices = np.arange(start, min(start + task.eval_batch_size, len(split)))
        batch = device.move(split.read(indices, row_seeds(0, Stream.EVALUATION, start, len(indices))))
        with device.autocast():
            output = task.infer(batch)
        pickle.dump(map_leaves(torch.Tensor, torch.Tensor.cpu, output) if device.is_cuda else output, inferred)
    task.train()
    inferred.seek(0)
    streams = ranks.gather(inferred)
    return task.score([pickle.load(streams[k % ranks.count]) for k in range(len(starts))]) if ranks.is_first else None
