"""The output heads and recurrent layers that the SELD models share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastexp.support.errors import ArgumentError, check_choice

HEADS = ("multi_accdoa", "accdoa", "sed_doa")
XYZ = ("x", "y", "z")
AXES = (XYZ, (*XYZ, "distance"), ("x", "y", "distance"))
"""What a track holds up to DCASE 2023, in 2024, and in 2025."""


def output_width(head: str, n_classes: int, axes: Sequence[str]) -> int:
    check_choice("head", head, HEADS)
    if tuple(axes) not in AXES:
        raise ArgumentError(f"axes must be one of {', '.join(map(str, AXES))}; not {axes}.")
    return {"multi_accdoa": 3 * len(axes), "accdoa": len(axes), "sed_doa": 1 + len(axes)}[head] * n_classes


def activate(output: Tensor, head: str, n_classes: int, axes: Sequence[str]) -> Tensor:
    """As each year's baseline does: tanh on directions, nothing at all in 2024, and ReLU on 2025's distances."""
    if tuple(axes) == XYZ:
        n_logits = n_classes if head == "sed_doa" else 0
        return torch.cat([output[..., :n_logits], output[..., n_logits:].tanh()], -1)
    if "z" in axes:
        return output
    directions, distances = output.unflatten(-1, (-1, 3, n_classes)).split([2, 1], -2)
    return torch.cat([directions.tanh(), distances.relu()], -2).flatten(-3)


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
