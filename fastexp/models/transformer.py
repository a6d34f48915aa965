"""Pre-norm Transformer layers, and the encoder that both translation models start with."""

import math
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.operators import Operator
from fastexp.kernels.products import Linear, prefers_onednn
from fastexp.models.fused import FusedModel, are_hooked, has_kernels
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_range

HEAD_HABITS = ((0, 0.0), (-1, 2.0), (1, 2.0), (0, 0.5))
"""ALiBi-like attention biases, which the heads cycle through: (preferred offset, penalty per position away from it).
With position encodings alone, a small model is slow to learn to attend to neighbouring tokens."""
FUSED_KEYS, FUSED_DIM_STEP = 128, 16
"""The kernel keeps the attention weights, so it is for short sequences. A head's width must fill its vectors."""
MIN_LINEAR_PRODUCTS = 1 << 23
"""In a smaller layer, padding and calls from Python cost more than oneDNN saves."""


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


def linear(layer: Any, x: Tensor, *, fused: bool) -> Tensor:
    """Apply a layer: by oneDNN, if it is linear and that trains faster."""
    # A subclass of `nn.Linear` would be passed over by quantization, which goes by a layer's exact type.
    fits = fused and not torch.compiler.is_compiling() and type(layer) is nn.Linear and layer.training
    fits = fits and x.numel() * layer.out_features >= MIN_LINEAR_PRODUCTS and not are_hooked(layer)
    by_onednn = fits and has_kernels(x) and prefers_onednn(x)
    output: Tensor = Linear.apply(x, layer.weight, layer.bias) if by_onednn else layer(x)
    return output


class Attention(nn.Module):
    def __init__(self, width: int, n_heads: int, *, fused: bool) -> None:
        super().__init__()
        self.n_heads, self.is_fused = n_heads, fused
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        fits = x.shape[2] % (self.n_heads * FUSED_DIM_STEP) == 0 and 0 < context.shape[1] <= FUSED_KEYS
        if self.is_fused and self.training and fits and has_kernels(x):
            self.fused_with = "numba"
            queries = linear(self.query, x, fused=True).unflatten(-1, (self.n_heads, -1))
            both = linear(self.key_value, context, fused=True).unflatten(-1, (2, self.n_heads, -1))
            bias = mask if mask.is_floating_point() else x.new_zeros(()).where(mask, -torch.inf)
            return linear(self.output, ATTEND(queries, both, bias)[0].flatten(2), fused=True)
        query = self._queries(x)
        return self._mix(query, self.keys_and_values(context), mask)

    def keys_and_values(self, context: Tensor) -> Tensor:
        """Map (B, T, width) to (2, B, heads, T, width / heads)."""
        both: Tensor = self.key_value(context).unflatten(-1, (2, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        return both

    def attend(self, x: Tensor, keys_and_values: Tensor, mask: Tensor) -> Tensor:
        return self._mix(self._queries(x), keys_and_values, mask)

    def _queries(self, x: Tensor) -> Tensor:
        queries: Tensor = self.query(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        return queries

    def _mix(self, query: Tensor, keys_and_values: Tensor, mask: Tensor) -> Tensor:
        key, value = keys_and_values
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


def _in_numba() -> Any:
    return import_module("fastexp.models.attention_numba")


def _fake(queries: Tensor, both: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    (n, n_queries, n_heads, _), n_vectors = queries.shape, (both.shape[1] + FUSED_DIM_STEP - 1) // FUSED_DIM_STEP
    return queries.new_empty(queries.shape), queries.new_empty(n, n_heads, n_queries, n_vectors * FUSED_DIM_STEP)


GRADIENTS = Operator(
    "attend_backward",
    "(Tensor upstream, Tensor queries, Tensor both, Tensor weights) -> (Tensor, Tensor)",
    lambda *arguments: _in_numba().differentiate(*arguments),
    fake=lambda upstream, queries, both, weights: (queries.new_empty(queries.shape), both.new_empty(both.shape)),
)
ATTEND = Operator(
    "attend",
    "(Tensor queries, Tensor both, Tensor bias) -> (Tensor, Tensor)",
    lambda *arguments: _in_numba().attend(*arguments),
    _fake,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2], output[1]),
    differentiate=lambda ctx, upstream: GRADIENTS(upstream, *ctx.saved_tensors),
)


class Layer(nn.Module):
    def __init__(
        self, width: int, ffn_width: int, n_heads: int, dropout: float, *, cross_attention: bool, fused: bool
    ) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(width)
        self.self_attention = Attention(width, n_heads, fused=fused)
        self.cross_norm = nn.LayerNorm(width) if cross_attention else None
        self.cross_attention = Attention(width, n_heads, fused=fused) if cross_attention else None
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, ffn_width), nn.ReLU(inplace=True), nn.Linear(ffn_width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor, context: Tensor | None, context_mask: Tensor | None) -> Tensor:
        normed = self.self_norm(x)
        x = x + self.dropout(self.self_attention(normed, normed, mask))
        if self.cross_attention is not None and self.cross_norm is not None:
            x = x + self.dropout(self.cross_attention(self.cross_norm(x), context, context_mask))
        output: Tensor = x + self.dropout(self._fed_forward(x))
        return output

    def _fed_forward(self, x: Tensor) -> Any:
        if are_hooked(self.feed_forward):
            return self.feed_forward(x)
        for layer in self.feed_forward:
            x = linear(layer, x, fused=self.self_attention.is_fused)
        return x


class Stack(nn.Module):
    habits: Tensor

    def __init__(self, n_layers: int, width: int, ffn_width: int, n_heads: int, dropout: float, **kinds: bool) -> None:
        super().__init__()
        habits = [HEAD_HABITS[head % len(HEAD_HABITS)] for head in range(n_heads)]
        self.register_buffer("habits", torch.tensor(habits), persistent=False)
        self.layers = nn.ModuleList(Layer(width, ffn_width, n_heads, dropout, **kinds) for _ in range(n_layers))
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, real: Tensor | None, context: Tensor | None = None, context_real: Tensor | None = None
    ) -> Tensor:
        """Apply the layer.

        `x` is (B, T, width), and `real`, (B, T), is false on padding. `context` and `context_real` are alike.

        Without `real` the stack is causal: a position sees none after it, and so no padding either.
        """
        bias = position_bias(x.shape[1], self.habits).to(x.dtype)
        seen = torch.ones_like(bias[None, :1], dtype=torch.bool).tril() if real is None else real[:, None, None]
        mask = bias.where(seen, -torch.inf)
        context_mask = None if context_real is None else context_real[:, None, None]
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x, mask, context, context_mask)
        output: Tensor = self.norm(x)
        return output


class EncoderDecoder(FusedModel):
    """Two stacks, and one embedding table for the source, the decoder's input and the output layer."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        ffn_width: int,
        n_heads: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float,
        impl: Side,
    ) -> None:
        super().__init__(impl)
        sizes = {"width": width, "ffn_width": ffn_width, "n_heads": n_heads}
        for name, value in {**sizes, "encoder_layers": encoder_layers, "decoder_layers": decoder_layers}.items():
            check_range(name, value, at_least=1)
        check_range("dropout", dropout, at_least=0, below=1)
        if width % (2 * n_heads):
            raise ArgumentError(f"width must be a multiple of twice the {n_heads} heads, not {width}.")
        self.width = width
        self.embedding = nn.Embedding(vocab_size, width)
        self.encoder = Stack(
            encoder_layers, width, ffn_width, n_heads, dropout, cross_attention=False, fused=self.is_fused
        )
        self.decoder = Stack(
            decoder_layers, width, ffn_width, n_heads, dropout, cross_attention=True, fused=self.is_fused
        )

    @property
    def projection(self) -> Tensor:
        """The (V, width) weight that turns the decoder's states into logits."""
        return self.embedding.weight

    def _encode(self, sources: Tensor, source_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, S, width) states, and which of them are not padding."""
        real = torch.arange(sources.shape[1], device=sources.device) < source_lengths[:, None]
        return self.encoder(self._embed_in_order(sources), real), real

    def _embed_in_order(self, tokens: Tensor, first_position: int = 0) -> Tensor:
        positions = torch.arange(first_position, first_position + tokens.shape[1], device=tokens.device)
        embedded = self._embed(tokens)
        return embedded + sinusoids(positions, self.width).to(embedded.dtype)

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.embedding(tokens)
        return embedded * math.sqrt(self.width)
