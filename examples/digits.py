"""A Dataset and a model of one's own, with no import from fastexp: scikit-learn's digits and a small CNN.

python -m fastexp.train --config-dir examples/conf -m experiment=digits impl=reference,optimized
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset

ROWS = {"train": slice(1280), "val": slice(1280, 1536), "test": slice(1536, None)}


class Digits(Dataset[tuple[Tensor, int]]):
    """Images of 8 by 8 pixels. Those for training get fresh noise each time."""

    def __init__(self, split: str) -> None:
        digits, self.is_noisy = load_digits(), split == "train"
        self.images = torch.tensor(digits.images[ROWS[split], None], dtype=torch.float32) / 16
        self.targets = digits.target[ROWS[split]].tolist()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        return torch.normal(image, 0.1) if self.is_noisy else image, self.targets[index]


class Net(nn.Module):
    """The optimized side keeps its channels last, which suits the convolution and pooling kernels."""

    def __init__(self, impl: str, width: int = 64) -> None:
        super().__init__()
        self.layout = torch.channels_last if impl == "optimized" else torch.contiguous_format
        self.first, self.second = nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, 2 * width, 3, padding=1)
        self.output = nn.Linear(2 * width * 4 * 4, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = F.gelu(self.first(images)).contiguous(memory_format=self.layout)
        features = F.avg_pool2d(F.gelu(self.second(features)), 2)
        logits: Tensor = self.output(features.flatten(1))
        return logits
