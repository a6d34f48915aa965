"""Scoring a whole split."""

import numpy as np
import torch

from fastexp.engine.device import Device
from fastexp.engine.parts import TaskModule
from fastexp.engine.seeds import Stream, row_seeds, seed_generators
from fastexp.protocols import Scores, Split


@torch.no_grad()
def evaluate(task: TaskModule, split: Split, device: Device) -> Scores:
    """Every row counts once. Whatever is random here is the same in every evaluation of every run."""
    seed_generators(0, Stream.EVALUATION)
    task.eval()
    inferred = []
    for start in range(0, len(split), task.eval_batch_size):
        indices = np.arange(start, min(start + task.eval_batch_size, len(split)))
        batch = device.move(split.read(indices, row_seeds(0, Stream.EVALUATION, start, len(indices))))
        with device.autocast():
            inferred.append(task.infer(batch))
    task.train()
    return task.score(inferred)
