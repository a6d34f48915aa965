"""A dataset of one's own: predicting the next byte of a text file. It uses only fastexp's public names.

python -m fastexp.train --config-dir examples/conf dataset=text dataset.path=FILE
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastexp import InputError
from fastexp.datasets import BaseTask, RawFiles, RowReader, StoredDataset, StoreWriter
from fastexp.protocols import Monitor, Scores, StepOutput


class TextDataset(StoredDataset):
    """Cuts a file into windows of `context` bytes and the byte that follows. The last tenth is for validation."""

    kind = "text"

    def __init__(
        self, path: str | None = None, context: int = 64, cache_dir: str | None = None, threads: int | None = None
    ) -> None:
        # A setting is whatever changes the store's contents: each value gets a store of its own.
        super().__init__(path, cache_dir=cache_dir, threads=threads, settings={"context": context})

    def find_files(self, path: Path) -> RawFiles:
        return RawFiles({"text": path / "text.txt" if path.is_dir() else path})

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        text, context = np.fromfile(files.by_role["text"], np.uint8), self.settings["context"]
        if len(text) <= 10 * context:
            raise InputError(f"{files.by_role['text']} has {len(text)} bytes, but needs more than {10 * context}.")
        windows = np.lib.stride_tricks.sliding_window_view(text, context + 1)[::context]
        n_val = len(windows) // 10
        store.put("train", windows[:-n_val])
        store.put("val", windows[-n_val:])
        store.info["vocab_size"] = 256  # The model, the loss and the task get it if they have such an argument.
        return {"train": len(windows) - n_val, "val": n_val}

    def open(self, split: str) -> "Windows":
        return Windows(self.store[split])

    def write_demo(self, folder: Path) -> None:
        sums = (f"{a} + {b} = {a + b}\n" for a, b in np.random.default_rng(0).integers(100, size=(10_000, 2)))
        (folder / "text.txt").write_bytes("".join(sums).encode())


class Windows:
    """A split. A batch is (inputs, targets), both (B, context) int64."""

    def __init__(self, rows: RowReader) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> tuple[Tensor, Tensor]:
        windows = torch.from_numpy(self.rows.take(indices)).long()
        return windows[:, :-1], windows[:, 1:]


class ByteModel(nn.Module):
    def __init__(self, vocab_size: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, vocab_size)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.output(self.gru(self.embedding(inputs))[0])
        return logits


class TextTask(BaseTask):
    """Calls the loss as `loss(logits, targets)`, with shapes (N, V) and (N,)."""

    monitor = Monitor("bits_per_byte", maximize=False)

    def counts(self, batch: tuple[Tensor, Tensor]) -> dict[str, int]:
        return {"bytes": batch[1].numel()}

    def forward(self, batch: tuple[Tensor, Tensor], step: int) -> StepOutput:
        inputs, targets = batch
        mean = self.loss(self.model(inputs).flatten(0, 1), targets.flatten())
        # A sum, which the engine divides by the count over all micro-batches and ranks.
        return StepOutput(sums={"bytes": mean * targets.numel()}, stats={})

    def infer(self, batch: tuple[Tensor, Tensor]) -> tuple[float, int]:
        inputs, targets = batch
        nats = F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
        return nats.item(), targets.numel()

    def score(self, inferred: Sequence[tuple[float, int]]) -> Scores:
        nats, n_bytes = map(sum, zip(*inferred, strict=True))
        return Scores({"bits_per_byte": nats / n_bytes / math.log(2)}, signatures={})
