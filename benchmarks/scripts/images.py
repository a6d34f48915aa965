"""A small ReLU network with batch norm, on a DataLoader. Rounding flips its ReLUs and its maxima."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

SEED, CHANGES = int(sys.argv[1]), sys.argv[2:]


class Images(Dataset[tuple[Tensor, int]]):
    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(1000 * SEED + index))
        image[:, index % 10] += 1
        return image + 0.1 * torch.randn(3, 12, 12) if "augmented" in CHANGES else image, index % 10


def main() -> None:
    torch.manual_seed(SEED)
    layers: list[nn.Module] = []
    for n_channels in (3, 16):
        norm = nn.BatchNorm2d(16, momentum=0.2 if "momentum" in CHANGES else 0.1)
        layers += [nn.Conv2d(n_channels, 16, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)]
    layout = torch.channels_last if "channels_last" in CHANGES else torch.contiguous_format
    model: Any = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10))
    model.to(memory_format=layout)
    optimizer = None if "by_hand" in CHANGES else torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(
        Images(), 256 if "large" in CHANGES else 32, shuffle=True, num_workers=int("workers" in CHANGES)
    )
    for _ in range(100):
        for images, labels in loader:
            model.zero_grad()
            logits = model(images.contiguous(memory_format=layout))
            F.cross_entropy(logits, labels, label_smoothing=0.01 * ("smoothing" in CHANGES)).backward()
            if optimizer:
                optimizer.step()
            for weight in () if optimizer else model.parameters():
                weight.data -= (0.051 if "faster" in CHANGES else 0.05) * weight.grad
        with torch.no_grad():
            model.eval()(torch.stack([Images()[k][0] for k in range(16)]))
        model.train()


if __name__ == "__main__":
    main()
