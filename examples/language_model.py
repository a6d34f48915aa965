"""A tiny Llama from transformers, which takes keywords and returns its own loss, on the lines of a text file.

python -m fastexp.train --config-dir examples/conf -m experiment=language_model impl=reference,optimized
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import LlamaConfig, LlamaForCausalLM

START, IGNORED = 256, -100


class Lines(Dataset[Tensor]):
    """Each line as its bytes, after a start token. Every tenth is for validation."""

    def __init__(self, text_path: str, split: str, max_length: int = 128) -> None:
        lines = [line for line in Path(text_path).read_bytes().splitlines() if line.strip()]
        self.lines = [line[: max_length - 1] for k, line in enumerate(lines) if (k % 10 == 9) == (split == "val")]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor([START, *self.lines[index]])


def collate(lines: list[Tensor]) -> dict[str, Tensor]:
    """Padding comes last, where causal attention needs no mask for it."""
    labels = pad_sequence(lines, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def llama(impl: str, width: int = 128, n_layers: int = 2) -> nn.Module:
    """The optimized side uses torch's fused attention."""
    config = LlamaConfig(
        vocab_size=START + 1,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=n_layers,
        num_attention_heads=4,
        use_cache=False,
        attn_implementation="sdpa" if impl == "optimized" else "eager",
    )
    model: nn.Module = LlamaForCausalLM(config)
    return model
