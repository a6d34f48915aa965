"""SALSA's network (Nguyen et al., 2022, arXiv:2110.00275)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastexp.models.seld_layers import HEADS, XYZ, BiGRU, activate, output_width
from fastexp.support.errors import check_range

DOWNSAMPLING = 16


class SeldResNet(nn.Module):
    """SALSA's network: a four-stage ResNet, a bidirectional GRU, and a small MLP for activity and for each axis.

    It downsamples time by 16, and repeats its outputs to give one per label frame. `n_channels`, `frames_per_label`,
    `n_classes`, `head` and `axes` are those of `SeldCRNN`.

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
    ) -> None:
        super().__init__()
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
            self.encoder += nn.Sequential(_Halving(), _Residual(inputs, outputs), _Residual(outputs, outputs))
        self.gru = BiGRU(8 * filters, width, n_layers=2, dropout=0.3)
        self.outputs = nn.ModuleList(
            nn.Sequential(
                *(nn.Dropout(0.2), nn.Linear(2 * width, width), nn.ReLU(inplace=True)),
                *(nn.Dropout(0.2), nn.Linear(width, n_classes)),
            )
            for _ in range(output_width(head, 1, axes))
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, n_channels, frames, columns) to (B, frames / frames_per_label, the head's values)."""
        states = self.gru(self.encoder(features.contiguous(memory_format=torch.channels_last)).mean(3).mT)
        output = activate(torch.cat([mlp(states) for mlp in self.outputs], -1), self.head, self.n_classes, self.axes)
        label_starts = torch.arange(0, features.shape[2], self.frames_per_label, device=features.device)
        return output.index_select(1, label_starts // DOWNSAMPLING)


class _Halving(nn.Module):
    """2 × 2 average pooling that keeps an odd last frame, since that may be a label's only frame."""

    def forward(self, maps: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(maps[..., : maps.shape[3] // 2 * 2], 2, ceil_mode=True)


class _Residual(nn.Module):
    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        first, last = _normed(n_inputs, n_outputs, 3), _normed(n_outputs, n_outputs, 3)
        nn.init.zeros_(last[1].weight)
        self.path = nn.Sequential(*first, nn.ReLU(inplace=True), nn.Dropout(0.1), *last)
        self.shortcut = nn.Identity() if n_inputs == n_outputs else nn.Sequential(*_normed(n_inputs, n_outputs, 1))

    def forward(self, maps: Tensor) -> Tensor:
        return torch.relu(self.path(maps) + self.shortcut(maps))


def _normed(n_inputs: int, n_outputs: int, kernel: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return nn.Conv2d(n_inputs, n_outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(n_outputs)
