"""The output heads and recurrent layers that the SELD models share."""

import torch
from torch import Tensor, nn

from fastexp.support.errors import check_choice

VALUES_PER_CLASS = {"multi_accdoa": 9, "accdoa": 3, "sed_doa": 4}
HEADS = tuple(VALUES_PER_CLASS)


def output_width(head: str, n_classes: int) -> int:
    check_choice("head", head, HEADS)
    return VALUES_PER_CLASS[head] * n_classes


def squash_directions(output: Tensor, head: str, n_classes: int) -> Tensor:
    """Apply tanh to the directions, but not to the activity logits that precede them in the "sed_doa" head."""
    n_logits = n_classes if head == "sed_doa" else 0
    return torch.cat([output[..., :n_logits], output[..., n_logits:].tanh()], -1)


class BiGRU(nn.Module):
    """Stacked one-layer GRUs. In a multi-layer nn.GRU, cuDNN's dropout would ignore the seed set for each step."""

    def __init__(self, n_inputs: int, width: int, n_layers: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.GRU(2 * width if k else n_inputs, width, batch_first=True, bidirectional=True) for k in range(n_layers)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        for k, layer in enumerate(self.layers):
            states = layer(self.dropout(states) if k else states)[0]
        return states
