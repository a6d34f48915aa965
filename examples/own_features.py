"""A plain PyTorch loop over features of one's own, which never have to fit in memory.

    python examples/own_features.py STORE [RECORDINGS]

The default 400 recordings make (7, 1920000, 200), the size of DCASE 2021's training set: 10.8 GB on disk.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from fastexp.datasets import FeatureStore, write_features

N_CLASSES, FRAMES_PER_LABEL = 10, 8


def recordings(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Stands in for your extractor. A minute of noise, in which each active class raises a band of its own."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        active = (generator.random((60, N_CLASSES)) < 0.2).repeat(10, 0).astype(np.float32)  # (600, classes)
        features = generator.random((7, 4800, 200), np.float32)
        features[0] += active.repeat(FRAMES_PER_LABEL, 0).repeat(200 // N_CLASSES, 1)
        yield features, active


def train(store: FeatureStore, n_steps: int = 100) -> list[float]:
    model = nn.Sequential(nn.AvgPool2d((FRAMES_PER_LABEL, 4)), nn.Conv2d(7, N_CLASSES, (1, 50)))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.03), []
    loader = DataLoader(store.windows(length=640, hop=40), batch_size=8, shuffle=True)
    for features, active in islice(loader, n_steps):  # (8, 7, 640, 200) and (8, 80, classes)
        loss = nn.functional.binary_cross_entropy_with_logits(model(features - 0.5)[..., 0].mT, active)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    path, count = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 400
    if not path.exists():
        write_features(path, recordings(count), frames_per_label=FRAMES_PER_LABEL)
    losses = train(store := FeatureStore(path))
    print(f"Trained on {store.shape}. The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
