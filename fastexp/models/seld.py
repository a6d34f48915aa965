"""Models of sound event localization and detection (SELD)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastexp.models.batch_norm import norm_relu
from fastexp.models.fused import FusedModel, are_hooked
from fastexp.models.gru import BiGRU
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice, check_range

# The output heads that the SELD models share.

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
    """Activate as each year's baseline does: tanh on directions, nothing in 2024, and ReLU on 2025's distances."""
    if tuple(axes) == XYZ:
        n_logits = n_classes if head == "sed_doa" else 0
        return torch.cat([output[..., :n_logits], output[..., n_logits:].tanh()], -1)
    if "z" in axes:
        return output
    directions, distances = output.unflatten(-1, (-1, 3, n_classes)).split([2, 1], -2)
    return torch.cat([directions.tanh(), distances.relu()], -2).flatten(-3)


# The small baseline of DCASE 2023's task on sound event localization and detection.

COLUMN_POOLS = (4, 4, 2)
N_ATTENTION_HEADS = 8


class SeldCRNN(FusedModel):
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
        impl: "optimized" trains faster on the CPU, with a fused GRU, and one kernel for batch norm, pooling and ReLU.
            Both sides have the same `state_dict` and dropout masks, and agree up to rounding.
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
        impl: Side = "optimized",
    ) -> None:
        super().__init__(impl)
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
                nn.ReLU(inplace=True),
                nn.Dropout2d(dropout),
            )
        self.gru = BiGRU(filters * n_left, width, gru_layers, dropout, fused=self.is_fused)
        self.attentions = nn.ModuleList(
            nn.MultiheadAttention(width, N_ATTENTION_HEADS, dropout, batch_first=True) for _ in range(attention_layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(attention_layers))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Linear(width, output_width(head, n_classes, axes)))

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, n_channels, frames, n_columns) to (B, frames / frames_per_label, the head's values)."""
        maps = features.contiguous(memory_format=torch.channels_last)
        layers: list[Any] = list(self.convolutions)
        if are_hooked(self.convolutions, *layers[1::5], *layers[2::5], *layers[3::5]):
            maps = self.convolutions(maps)
        else:
            for convolve, norm, pool, _, drop in (layers[k : k + 5] for k in range(0, len(layers), 5)):
                maps = drop(norm_relu(convolve(maps), norm, fused=self.is_fused, pool=pool.kernel_size))
        forwards, backwards = self.gru(maps.transpose(1, 2).flatten(2)).tanh().chunk(2, -1)
        states = forwards * backwards
        for attention, norm in zip(self.attentions, self.norms, strict=True):
            states = norm(states + attention(states, states, states, need_weights=False)[0])
        return activate(self.output(states), self.head, self.n_classes, self.axes)


# SALSA's network (Nguyen et al., 2022, arXiv:2110.00275).

DOWNSAMPLING = 16


class SeldResNet(FusedModel):
    """SALSA's network: a four-stage ResNet, a bidirectional GRU, and a small MLP for activity and for each axis.

    It downsamples time by 16, and repeats its outputs to give one per label frame. `n_channels`, `frames_per_label`,
    `n_classes`, `head`, `axes` and `impl` are those of `SeldCRNN`.

    Args:
        filters: The channels of the first stage. Each later stage doubles them.
        width: The hidden size of the GRU and of the MLPs.
    """

    heads = HEADS

    def __init__(
        self,
        n_channels: int,
        frames_per_label: int,
        n_classes: int,
        *,
        head: str = "sed_doa",
        axes: Sequence[str] = XYZ,
        filters: int = 64,
        width: int = 256,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(impl)
        check_range("filters", filters, at_least=1)
        check_range("width", width, at_least=1)
        self.head, self.n_classes, self.frames_per_label = head, n_classes, frames_per_label
        self.axes = tuple(axes)
        self.encoder = nn.Sequential(
            *(*_normed(n_channels, filters, 3), nn.ReLU(inplace=True)),
            *(*_normed(filters, filters, 3), nn.ReLU(inplace=True)),
        )
        for stage in range(4):
            inputs, outputs = filters << max(stage - 1, 0), filters << stage
            blocks = (_Residual(n, outputs, fused=self.is_fused) for n in (inputs, outputs))
            self.encoder += nn.Sequential(_Halving(), *blocks)
        self.gru = BiGRU(8 * filters, width, n_layers=2, dropout=0.3, fused=self.is_fused)
        self.outputs = nn.ModuleList(
            nn.Sequential(
                *(nn.Dropout(0.2), nn.Linear(2 * width, width), nn.ReLU(inplace=True)),
                *(nn.Dropout(0.2), nn.Linear(width, n_classes)),
            )
            for _ in range(output_width(head, 1, axes))
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, n_channels, frames, columns) to (B, frames / frames_per_label, the head's values)."""
        maps = features.contiguous(memory_format=torch.channels_last)
        first, first_norm, first_relu, second, second_norm, second_relu, *stages = self.encoder
        if are_hooked(self.encoder, first_norm, first_relu, second_norm, second_relu):
            maps = self.encoder(maps)
        else:
            maps = norm_relu(first(maps), first_norm, fused=self.is_fused)
            maps = norm_relu(second(maps), second_norm, fused=self.is_fused)
            for stage in stages:
                maps = stage(maps)
        states = self.gru(maps.permute(0, 2, 3, 1).mean(2))
        output = activate(torch.cat([mlp(states) for mlp in self.outputs], -1), self.head, self.n_classes, self.axes)
        label_starts = torch.arange(0, features.shape[2], self.frames_per_label, device=features.device)
        return output.index_select(1, label_starts // DOWNSAMPLING)


class _Halving(nn.Module):
    """2 × 2 average pooling that keeps an odd last frame, since that may be a label's only frame."""

    def forward(self, maps: Tensor) -> Tensor:
        # Cutting an odd column off first would give the large gradient another layout.
        halved = nn.functional.avg_pool2d(maps, 2, ceil_mode=True)
        return halved[..., :-1].contiguous(memory_format=torch.channels_last) if maps.shape[3] % 2 else halved


class _Residual(nn.Module):
    def __init__(self, n_inputs: int, n_outputs: int, *, fused: bool) -> None:
        super().__init__()
        self._is_fused = fused
        first, last = _normed(n_inputs, n_outputs, 3), _normed(n_outputs, n_outputs, 3)
        nn.init.zeros_(last[1].weight)
        self.path = nn.Sequential(*first, nn.ReLU(inplace=True), nn.Dropout(0.1), *last)
        self.shortcut = nn.Identity() if n_inputs == n_outputs else nn.Sequential(*_normed(n_inputs, n_outputs, 1))

    def forward(self, maps: Tensor) -> Tensor:
        layers: Any = self.path
        first, first_norm, relu, drop, last, last_norm = layers
        if are_hooked(self.path, first_norm, relu, drop, last_norm):
            return torch.relu(self.path(maps) + self.shortcut(maps))
        hidden = norm_relu(first(maps), first_norm, fused=self._is_fused, dropout=drop.p if drop.training else 0.0)
        return norm_relu(last(hidden), last_norm, fused=self._is_fused, shortcut=self.shortcut(maps))


def _normed(n_inputs: int, n_outputs: int, kernel: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return nn.Conv2d(n_inputs, n_outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(n_outputs)
