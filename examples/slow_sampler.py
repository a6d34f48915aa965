"""A training script with a slow line, for `fastexp profile` to find."""

import torch
from torch import nn

features, labels = torch.randn(100_000, 64), [k % 500 for k in range(100_000)]
model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 500))
optimizer = torch.optim.AdamW(model.parameters())


def members(label: int) -> list[int]:
    return [k for k, own in enumerate(labels) if own == label]


for _ in range(1000):
    classes = torch.randperm(500)[:16].tolist()
    rows = [members(label)[k] for label in classes for k in torch.randperm(200)[:2].tolist()]
    loss = nn.functional.cross_entropy(model(features[rows]), torch.tensor(classes).repeat_interleave(2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
