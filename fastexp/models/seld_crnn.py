"""The small baseline of DCASE 2023's task on sound event localization and detection."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastexp.models.seld_layers import HEADS, XYZ, BiGRU, activate, output_width
from fastexp.support.errors import ArgumentError, check_range

COLUMN_POOLS = (4, 4, 2)
N_ATTENTION_HEADS = 8


class SeldCRNN(nn.Module):
    """The DCASE 2023 baseline: three convolutions, a bidirectional GRU with multiplied directions, and attention.

    Args:
        n_channels: The number of feature channels.
        n_columns: The number of frequency bins or mel bands.
        frames_per_label: The number of feature frames in a 100 ms label frame.
        n_classes: The number of sound classes, C.
        head: The loss's output format: "multi_accdoa" (3AC values per frame), "accdoa" (AC) or "sed_doa" (4C).
        axes: The A values of a track, from the dataset: x, y and z; those and "distance"; or x, y and "distance".
        filters: The channels of each convolution.
        width: The hidden size of the GRU and of self-attention, which needs a multiple of 8.
        gru_layers, attention_layers: The number of layers of each kind.
        dropout: The dropout probability in the convolutions, between GRU layers and in attention.
        stride: The first convolution's stride. None is 1 for the baseline's features, and 2 for finer ones such as
            SALSA's, which then cost about as much.
        batch_norm: Whether batch normalization follows each convolution.
    """

    heads = HEADS

    def __init__(
        self,
        n_channels: int,
        n_columns: int,
        frames_per_label: int,
        n_classes: int,
        *,
        head: str = "multi_accdoa",
        axes: Sequence[str] = XYZ,
        filters: int = 64,
        width: int = 128,
        gru_layers: int = 2,
        attention_layers: int = 2,
        dropout: float = 0.05,
        stride: int | None = None,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        for name, value in {"filters": filters, "width": width, "gru_layers": gru_layers, "stride": stride}.items():
            check_range(name, value, at_least=1)
        check_range("attention_layers", attention_layers, at_least=0)
        check_range("dropout", dropout, at_least=0, below=1)
        if attention_layers and width % N_ATTENTION_HEADS:
            raise ArgumentError(f"width must be a multiple of the {N_ATTENTION_HEADS} attention heads, not {width}.")
        stride = stride or (2 if frames_per_label % 2 == 0 and n_columns > 64 else 1)
        n_left = -(-n_columns // stride) // 32
        if frames_per_label % stride or not n_left:
            raise ArgumentError(f"stride must divide the {frames_per_label} frames of a label, and leave 32 columns.")

        self.head, self.n_classes, self.axes = head, n_classes, tuple(axes)
        self.convolutions = nn.Sequential()
        for k, pool in enumerate(COLUMN_POOLS):
            self.convolutions += nn.Sequential(
                nn.Conv2d(filters if k else n_channels, filters, 3, 1 if k else stride, 1, bias=not batch_norm),
                nn.BatchNorm2d(filters) if batch_norm else nn.Identity(),
                nn.MaxPool2d((1 if k else frames_per_label // stride, pool)),
                nn.ReLU(inplace=True),  # ReLU commutes with max pooling, and is cheaper after it.
                nn.Dropout2d(dropout),
            )
        self.gru = BiGRU(filters * n_left, width, gru_layers, dropout)
        self.attentions = nn.ModuleList(
            nn.MultiheadAttention(width, N_ATTENTION_HEADS, dropout, batch_first=True) for _ in range(attention_layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(attention_layers))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Linear(width, output_width(head, n_classes, axes)))

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, n_channels, frames, n_columns) to (B, frames / frames_per_label, the head's values)."""
        maps = self.convolutions(features.contiguous(memory_format=torch.channels_last))
        forwards, backwards = self.gru(maps.transpose(1, 2).flatten(2)).tanh().chunk(2, -1)
        states = forwards * backwards
        for attention, norm in zip(self.attentions, self.norms, strict=True):
            states = norm(states + attention(states, states, states, need_weights=False)[0])
        return activate(self.output(states), self.head, self.n_classes, self.axes)
