"""A training script with one fault, for `fastexp profile`: slow_script.py FAULT [STEPS]. Its line ends in `# FAULT`.

The fault `delays` instead waits in each phase for as long as `DELAYS_MS` says.
"""

import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

DELAYS_MS = {"data": 30, "forward": 10, "loss": 15, "backward": 20, "optimizer": 5, "evaluation": 12, "rest": 8}
EVALUATE_EVERY = 4
fault = sys.argv[1] if __name__ == "__main__" else ""


def delay(phase: str, times: int = 1) -> None:
    if fault.startswith("delays"):
        time.sleep(times * DELAYS_MS[phase] / 1e3)


def read_features(n_files: int, n_rows: int) -> Any:
    parts = []
    for _ in range(n_files):
        parts.append(np.random.default_rng(0).random((n_rows, 32), np.float32))
    return np.concatenate(parts)  # concatenation


def remapped(ids: Any) -> Any:
    known: dict[int, int] = {}
    for row in range(len(ids)):
        for column in range(ids.shape[1]):
            ids[row, column] = known.setdefault(int(ids[row, column]), len(known))  # remapping
    return ids


def balanced(labels: list[int], n_batches: int) -> Iterator[list[int]]:
    for k in range(n_batches):
        batch = []
        for label in range(k % 90, k % 90 + 8):
            members = [index for index, own in enumerate(labels) if own == label]  # sampler
            batch += members[:4]
        yield batch


class Rows(Dataset[Any]):
    def __init__(self) -> None:
        self.features = read_features(20, 200_000 if fault == "concatenation" else 100)
        self.ids = remapped(np.random.default_rng(0).integers(999, size=(600_000 if fault == "remapping" else 1, 13)))

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> Any:
        row = self.features[index % len(self.features)]
        if fault == "transform":
            row = np.fft.irfft(np.fft.rfft(np.resize(row, 50_000)))[:32].astype(np.float32)  # transform
        return row, index % 100


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        delay("backward")
        return gradient


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 20_000 if fault == "gather" else 100))

    def forward(self, x: Tensor) -> Tensor:
        delay("forward", self.training)
        return SlowBackward.apply(self.layers(x))  # type: ignore[no-any-return]


class SlowSGD(torch.optim.SGD):
    def step(self, closure: Any = None) -> Any:
        delay("optimizer")
        return super().step(closure)


def score(logits: Tensor, labels: Tensor) -> Tensor:
    delay("loss")
    log_probabilities = logits.log_softmax(1)
    total = -log_probabilities[torch.arange(len(labels)), labels].mean()
    for shift in range(40 * (fault == "gather")):
        picked = log_probabilities.gather(1, (labels + shift)[:, None])  # gather
        total = total - 0.01 * picked.mean()
    return total


def produce(rows: list[Any]) -> Any:
    delay("data")
    return torch.utils.data.default_collate(rows)


def check(model: nn.Module) -> None:
    model.eval()
    with torch.no_grad():
        model(torch.zeros(4, 32))
        delay("evaluation", EVALUATE_EVERY)
    model.train()


def main(n_steps: int) -> None:
    rows, model = Rows(), Net()
    optimizer = SlowSGD(model.parameters(), lr=0.01)
    order: Any = {"batch_sampler": balanced([k % 100 for k in range(len(rows))], n_steps)}
    order = order if fault == "sampler" else {"batch_size": 32, "sampler": range(32 * n_steps)}
    batches = iter(DataLoader(rows, **order, collate_fn=produce, num_workers=fault == "transform"))
    losses, kept, total = [], [], torch.zeros(())
    for step in range(n_steps):
        if fault == "delays_by_hand":
            x, labels = produce([rows[step], rows[step + 1]])
        else:
            x, labels = next(batches)
        logits = model(x)
        loss = score(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if fault == "graphs":
            losses.append(loss)  # graphs
        if fault == "arrays":  # A lesser leak beside it.
            total += loss
            kept.append(logits.detach().repeat(9, 1))  # arrays
        delay("rest")
        if step % EVALUATE_EVERY == 0:
            check(model)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[2]) if sys.argv[2:] else 100_000)
