"""Pre-norm Transformer layers with no causal mask."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_HABITS = ((0, 0.0), (-1, 2.0), (1, 2.0), (0, 0.5))
"""ALiBi-like attention biases, which the heads cycle through: (preferred offset, penalty per position away from it).
With position encodings alone, a small model is slow to learn to attend to neighbouring tokens."""


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return (..., width) sinusoidal position encodings."""
    angles = positions[..., None] * torch.logspace(0, -3, width // 2, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


def position_bias(length: int, habits: Tensor) -> Tensor:
    """Return the (heads, queries, keys) bias to add to self-attention scores."""
    offsets, penalties = habits.T[..., None, None]
    positions = torch.arange(length, device=habits.device)
    bias: Tensor = -penalties * (positions - positions[:, None] - offsets).abs()
    return bias


class Attention(nn.Module):
    def __init__(self, width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        query = self.query(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        key, value = self.key_value(context).unflatten(-1, (2, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class Layer(nn.Module):
    def __init__(self, width: int, ffn_width: int, n_heads: int, dropout: float, cross_attention: bool) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(width)
        self.self_attention = Attention(width, n_heads)
        self.cross_norm = nn.LayerNorm(width) if cross_attention else None
        self.cross_attention = Attention(width, n_heads) if cross_attention else None
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, ffn_width), nn.ReLU(inplace=True), nn.Linear(ffn_width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor, context: Tensor | None, context_mask: Tensor | None) -> Tensor:
        normed = self.self_norm(x)
        x = x + self.dropout(self.self_attention(normed, normed, mask))
        if self.cross_attention is not None and self.cross_norm is not None:
            x = x + self.dropout(self.cross_attention(self.cross_norm(x), context, context_mask))
        output: Tensor = x + self.dropout(self.feed_forward(x))
        return output


class Stack(nn.Module):
    habits: Tensor

    def __init__(
        self, n_layers: int, width: int, ffn_width: int, n_heads: int, dropout: float, *, cross_attention: bool
    ) -> None:
        super().__init__()
        habits = [HEAD_HABITS[head % len(HEAD_HABITS)] for head in range(n_heads)]
        self.register_buffer("habits", torch.tensor(habits), persistent=False)
        self.layers = nn.ModuleList(Layer(width, ffn_width, n_heads, dropout, cross_attention) for _ in range(n_layers))
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, real: Tensor, context: Tensor | None = None, context_real: Tensor | None = None
    ) -> Tensor:
        """`x` is (B, T, width), and `real`, (B, T), is false on padding. `context` and `context_real` are alike."""
        mask = position_bias(x.shape[1], self.habits).to(x.dtype).where(real[:, None, None], -torch.inf)
        context_mask = None if context_real is None else context_real[:, None, None]
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x, mask, context, context_mask)
        output: Tensor = self.norm(x)
        return output
