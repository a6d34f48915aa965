"""Datasets, models and losses as users of `dataset=torch` write them. None knows of fastexp."""

import random
from pathlib import Path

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


class Contrastive(nn.Module):
    """A user's own loss that compares rows."""

    def forward(self, embeddings, labels):
        distances, same = torch.cdist(embeddings, embeddings), labels[:, None] == labels
        hinge = (distances[:, :, None] - distances[:, None] + 1).relu()
        return (hinge * (same[:, :, None] & ~same[:, None])).mean()


class ByClass(torch.utils.data.Dataset):
    """Its items are listed class by class, so no batch of 8 has two classes."""

    def __init__(self):
        self.targets = torch.arange(3).repeat_interleave(16)
        self.rows = torch.randn(48, 4, generator=torch.Generator().manual_seed(0)) + torch.eye(4)[self.targets] * 2

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.rows[index], self.targets[index]


def constant(predictions, targets):
    return 0.5


def never_reached(predictions, targets):
    return float((predictions.argmax(1) == targets).all() and predictions.min() == 0)


def with_one_cycle(params):
    optimizer = torch.optim.SGD(params, 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def halving(params):
    optimizer = torch.optim.SGD(params, 0.1)
    optimizer.register_step_post_hook(
        lambda *_: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] / 2)
    )
    return optimizer


class Shrink:
    """A callback whose state decides the weights."""

    def __init__(self, model, folder):
        self.model, self.folder, self.n_validations = model, folder, 0

    def on_step(self, step, values):
        with torch.no_grad():
            next(self.model.parameters()).mul_(1 - 0.01 * self.n_validations)

    def on_validation(self, step, metrics):
        self.n_validations += "loss" in metrics

    def on_end(self):
        (self.folder / "validations.txt").write_text(str(self.n_validations))

    def state_dict(self):
        return {"n": self.n_validations}

    def load_state_dict(self, state):
        self.n_validations = state["n"]


class Interrupt:
    def __init__(self, at):
        self.at = at

    def on_step(self, step, values):
        if step == self.at and not Path("interrupted").exists():
            Path("interrupted").touch()
            raise RuntimeError("a planned fault")


class Lightning:
    def on_train_batch_end(self):
        pass


class Adapted(nn.Module):
    """A frozen base from a file, a frozen layer that is random, and a head."""

    def __init__(self):
        super().__init__()
        self.base, self.random, self.head = nn.Linear(4, 60_000), nn.Linear(4, 4), nn.Linear(4, 3)
        self.base.load_state_dict(torch.load("base.pt"))
        self.base.requires_grad_(False), self.random.requires_grad_(False)

    def forward(self, x):
        return self.head(self.base(self.random(x)).view(len(x), 4, -1)[..., :5].sum(2))


class Unfreeze:
    def __init__(self, model):
        self.model = model

    def on_step(self, step, values):
        self.model.base.requires_grad_(step >= 3)


def lora(name, trains_norm=False):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(r=2, fan_in_fan_out=True))
    model.transformer.ln_f.requires_grad_(trains_norm)
    return model


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return dict.fromkeys(("input_ids", "labels"), (torch.arange(6) + index) % 20)


class Numbers(torch.utils.data.IterableDataset):
    """Each item has its number as its first feature, and noise as its second."""

    def __init__(self, n=37, splits=False, shuffles=False):
        self.n, self.splits, self.shuffles = n, splits, shuffles

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        numbers = torch.randperm(self.n).tolist() if self.shuffles else range(self.n)
        for k in numbers[info.id :: info.num_workers] if info and self.splits else numbers:
            yield numbered({"k": k})["x"] + torch.tensor([0, torch.rand(()), 0, 0]), k % 3


class Unseeded(Numbers):
    def __iter__(self):
        return ((torch.tensor(np.random.default_rng().random(4), dtype=torch.float32), 0) for _ in range(9))


class SeededByWorker(Numbers):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return ((x + (info.id if info else 0) / 10, y) for x, y in super().__iter__())


class Remembering(torch.utils.data.IterableDataset):
    def __init__(self):
        self.k = 0

    def __iter__(self):
        while self.k < 37:
            self.k += 1
            yield numbered({"k": self.k - 1})["x"], self.k % 3
        self.k = 0

    def state_dict(self):
        return {"k": self.k}

    def load_state_dict(self, state):
        self.k = state["k"]


def numbered(row):
    return {"x": torch.tensor([row["k"], 0.0, 1, 2]), "y": row["k"] % 3}


def _rows(shards):
    return ({"k": k} for shard in shards for k in shard)


def from_the_hub(shuffles=False):
    import datasets

    shards = [list(range(start, min(start + 10, 37))) for start in range(0, 37, 10)]
    stream = datasets.IterableDataset.from_generator(_rows, gen_kwargs={"shards": shards})
    return (stream.shuffle(seed=0, buffer_size=8) if shuffles else stream).map(numbered, remove_columns="k")


class Noting(Net):
    """Writes down the numbers of the items that it trains on."""

    def forward(self, x):
        if self.training:
            with Path("seen.txt").open("a") as file:
                file.write(" ".join(str(int(k)) for k in x[:, 0]) + "\n")
        return super().forward(x / 10)


class Listener(nn.Module):
    def __init__(self, sample_rate):
        super().__init__()
        self.filters = nn.Conv1d(1, 8, sample_rate // 100, sample_rate // 200)

    def forward(self, audio, lengths):
        assert audio.abs().max() <= 1
        return self.filters(audio[:, None]).abs().sum(2) / lengths[:, None]
