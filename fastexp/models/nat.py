"""A non-autoregressive Transformer, which gives every output position in one pass."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.models.transformer import Stack, sinusoids
from fastexp.support.errors import ArgumentError, check_range

LENGTH_PRIOR_SCALE = 4.0


class NATransformer(nn.Module):
    """An encoder, a length predictor, and a decoder that starts from the encoder's states stretched to that length.

    One embedding table serves the source and the output. Padding never changes a sentence's result.

    Args:
        max_length: The longest source, and the longest length that can be predicted.
    """

    heads = ("tokens_and_blanks", "tokens")

    def __init__(
        self,
        vocab_size: int,
        max_length: int = 256,
        *,
        width: int = 128,
        ffn_width: int = 256,
        n_heads: int = 4,
        encoder_layers: int = 2,
        decoder_layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = {"width": width, "ffn_width": ffn_width, "n_heads": n_heads}
        for name, value in {**sizes, "encoder_layers": encoder_layers, "decoder_layers": decoder_layers}.items():
            check_range(name, value, at_least=1)
        check_range("dropout", dropout, at_least=0, below=1)
        if width % (2 * n_heads):
            raise ArgumentError(f"width must be a multiple of twice the {n_heads} heads, not {width}.")
        self.width = width
        self.max_length = max_length
        self.embedding = nn.Embedding(vocab_size, width)
        self.encoder = Stack(encoder_layers, width, ffn_width, n_heads, dropout, cross_attention=False)
        self.decoder = Stack(decoder_layers, width, ffn_width, n_heads, dropout, cross_attention=True)
        self.length_offsets = nn.Linear(width, 2 * max_length + 1)

        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        with torch.no_grad():  # Start near the source's length, or an untrained model would decode very long outputs.
            self.length_offsets.bias.copy_(-torch.arange(-max_length, max_length + 1).abs() / LENGTH_PRIOR_SCALE)

    def forward(
        self, sources: Tensor, source_lengths: Tensor, output_lengths: Tensor, n_positions: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Token logits, (B, M, V), and length logits, (B, max_length + 1), for (B, S) padded sources."""
        states, length_logits = self.encode(sources, source_lengths)
        return self.decode(states, source_lengths, output_lengths, n_positions), length_logits

    def encode(self, sources: Tensor, source_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's states, (B, S, width), and a logit for each output length from 0 to `max_length`."""
        positions = torch.arange(sources.shape[1], device=sources.device)
        real = positions < source_lengths[:, None]
        embedded = self.embedding(sources) * math.sqrt(self.width)
        states = self.encoder(embedded + sinusoids(positions, self.width).to(embedded.dtype), real)

        # What is learned is the difference from the source's length, which carries over to lengths seldom seen.
        pooled = (states * real[..., None]).sum(1) / source_lengths[:, None]
        offsets = torch.arange(self.max_length + 1, device=sources.device) - source_lengths[:, None]
        return states, self.length_offsets(pooled).gather(1, offsets + self.max_length)

    def decode(
        self, states: Tensor, source_lengths: Tensor, output_lengths: Tensor, n_positions: int | None = None
    ) -> Tensor:
        """Token logits, (B, M, V). M is `n_positions`, or else the largest length, which the host has to wait for."""
        source_positions = torch.arange(states.shape[1], device=states.device)
        positions = torch.arange(n_positions or int(output_lengths.max()), device=states.device)
        source_real = source_positions < source_lengths[:, None]

        centres = (positions + 0.5) * (source_lengths / output_lengths)[:, None] - 0.5
        closeness = -(centres[..., None] - source_positions).square().to(states.dtype)
        copied = closeness.masked_fill(~source_real[:, None], -torch.inf).softmax(-1) @ states
        inputs = copied + sinusoids(positions, self.width).to(copied.dtype)
        outputs = self.decoder(inputs, positions < output_lengths[:, None], states, source_real)
        return F.linear(outputs, self.embedding.weight)
