"""Datasets, models and losses as users of `dataset=torch` write them. None knows of fastexp."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class Points:
    """Three classes. `noise` names the generator of its augmentation, and `form` what an item looks like."""

    def __init__(self, n=24, noise=None, form="pair", impl="reference", gap=0.0):
        self.y = torch.arange(n) % 3
        self.x = torch.randn(n, 4) + 2 * F.one_hot(self.y, 4)
        self.noise, self.form, self.gap = noise, form, gap if impl == "optimized" else 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x, y = self.x[index] * (1 + self.gap), int(self.y[index])
        draws = {"torch": lambda: torch.rand(()), "numpy": np.random.normal, "python": random.random}
        if self.noise == "own":
            x = x + np.random.default_rng().random()
        elif self.noise == "rare":
            x = x + torch.rand(()) + (np.random.rand() if index == 17 else 0)
        elif self.noise:
            x = x + draws[self.noise]()
        if self.form == "raises" and index == 5:
            raise KeyError("no such row")
        forms = {"dict": {"x": x, "label": y}, "two": ((x[:2], x[2:]), y), "three": (x, y, index), "bare": x}
        return (forms | {"ragged": (x[: 2 + index % 2], y), "lists": {"x": [1, 2], "y": y}}).get(self.form, (x, y))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield torch.zeros(4), 0


def part_of_a_split(which):
    return torch.utils.data.random_split(range(30), [20, 10])[which]


def stack(items, impl="reference", gap=0.0):
    x, y = torch.utils.data.default_collate(items)
    return x * (1 + gap * (impl == "optimized")), y


class Net(nn.Module):
    def __init__(self, impl="reference", gap=0.0, dropout=0.0, head=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, head))
        self.gap = gap if impl == "optimized" else 0

    def forward(self, x):
        return self.layers(x) * (1 + self.gap)


class TwoInputs(Net):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class WithLoss(Net):
    def forward(self, x, targets=None):
        logits = super().forward(x)
        return logits, None if targets is None else F.cross_entropy(logits, targets)


class WrongWhenCompiled(Net):
    def forward(self, x):
        return super().forward(x) * (1.01 if torch.compiler.is_compiling() else 1)


def pretrained():
    return Net(dropout=0.5).eval()


class Sentences:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return (torch.arange(2 + index * 5 % 9) * (index + 1)) % 10 + 1


def pad(items, ignored=-100):
    labels = pad_sequence(items, batch_first=True, padding_value=ignored)
    return {"ids": labels.clamp(min=0), "labels": labels}


class Bigrams(nn.Module):
    """Its own loss is a mean over `over`."""

    def __init__(self, over="next_tokens", ignored=-100):
        super().__init__()
        self.table, self.over, self.ignored = nn.Embedding(11, 11), over, ignored

    def forward(self, ids, labels):
        logits = self.table(ids).mT
        if self.over == "next_tokens":
            logits, labels = logits[..., :-1], labels[:, 1:]
        each = F.cross_entropy(logits, labels, ignore_index=self.ignored, reduction="none")
        return {"loss": each.sum() / (len(ids) if self.over == "rows" else (labels != self.ignored).sum())}


def spread(outputs, targets):
    """It compares the rows of a batch."""
    return F.cross_entropy(outputs - outputs.mean(0), targets)


def largest(predictions, targets):
    return {"target": targets.max(), "rows": len(predictions)}


class Graphs:
    """A batch as graph libraries make it: an object that holds its target, and moves itself."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def to(self, device):
        return Graphs(self.x.to(device), self.y.to(device))


def collate_as(items, form):
    x, y = torch.utils.data.default_collate(items)
    if form == "graph":
        return Graphs(x, y)
    if form == "packed":
        return nn.utils.rnn.pack_sequence([row.expand(1 + k % 2, 4) for row, k in zip(x, y, strict=True)], False), y
    return (x.double() if form == "float64" else x[:, :1].expand(-1, 4)), y


class AnyInput(Net):
    def forward(self, x):
        if isinstance(x, nn.utils.rnn.PackedSequence):
            x = x.data[: x.batch_sizes[0]][x.unsorted_indices]
        return super().forward(x.x if isinstance(x, Graphs) else x.float())
