"""Fine-tune pretrained distilgpt2 with LoRA on the lines of a text file. It needs transformers and peft.

fastexp train --config-dir examples/conf experiment=lora
fastexp export outputs/RUN --output adapter
"""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100


class Lines(Dataset[Tensor]):
    """Each line as its tokens. Every tenth is for validation."""

    def __init__(self, text_path: str, tokenizer: str, split: str, max_length: int = 48) -> None:
        lines = [line for line in Path(text_path).read_text(encoding="utf-8").splitlines() if len(line.split()) > 5]
        lines = [line for k, line in enumerate(dict.fromkeys(lines)) if (k % 10 == 9) == (split == "val")]
        self.ids = AutoTokenizer.from_pretrained(tokenizer)(lines, truncation=True, max_length=max_length)["input_ids"]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self.ids[index])


def collate(lines: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(lines, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED).long(), "labels": labels}


def model(name: str, rank: int = 4, dropout: float = 0.1) -> Any:
    base = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=dropout, embd_pdrop=dropout, resid_pdrop=dropout)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=rank, fan_in_fan_out=True))
