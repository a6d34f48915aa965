"""A non-autoregressive Transformer, which predicts every output position in one pass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.models.transformer import EncoderDecoder, sinusoids
from fastexp.protocols import Side

LENGTH_PRIOR_SCALE = 4.0


class NATransformer(EncoderDecoder):
    """A non-autoregressive Transformer: an encoder, a length predictor and a decoder with no causal mask.

    The decoder's input is the encoder's states, interpolated to the output length. One embedding table serves the
    source and the output layer. Padding never changes a sentence's result.

    Args:
        vocab_size: The number of tokens, V, shared by both languages.
        max_length: The longest source, and the longest output length that can be predicted, in tokens.
        head: "tokens", "tokens_and_blanks", or "upsampled_tokens" for CTC, which has no length predictor.
        mask: The token id that marks a masked position in `shown`.
        width: The hidden size. It must be a multiple of `2 * n_heads`.
        ffn_width: The inner size of the feed-forward layers.
        n_heads: The number of attention heads.
        encoder_layers, decoder_layers: The number of layers in each stack.
        dropout: The dropout probability on each stack's input and each sublayer's output.
        impl: "optimized" trains on the CPU with a kernel for attention over up to 128 keys, if a head's width is a
            multiple of 16. On AMD's processors with AVX-512, its linear layers use oneDNN. Both sides have the same
            `state_dict`, and agree up to rounding.
    """

    heads = ("tokens_and_blanks", "tokens", "upsampled_tokens")

    def __init__(
        self,
        vocab_size: int,
        max_length: int = 256,
        *,
        head: str = "tokens",
        mask: int = 2,
        width: int = 128,
        ffn_width: int = 256,
        n_heads: int = 4,
        encoder_layers: int = 2,
        decoder_layers: int = 2,
        dropout: float = 0.0,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(vocab_size, width, ffn_width, n_heads, encoder_layers, decoder_layers, dropout, impl)
        self.max_length = max_length
        self.mask = mask
        self.length_offsets = None if head == "upsampled_tokens" else nn.Linear(width, 2 * max_length + 1)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        if self.length_offsets is not None:  # Start near the source's length, or untrained outputs would be very long.
            self.length_offsets.bias.data.copy_(-torch.arange(-max_length, max_length + 1).abs() / LENGTH_PRIOR_SCALE)

    def forward(
        self,
        sources: Tensor,
        source_lengths: Tensor,
        output_lengths: Tensor,
        n_positions: int | None = None,
        *,
        shown: Tensor | None = None,
        project: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Run `encode` and `decode`, which describe the arguments. Return the decoder output and the length logits."""
        states, length_logits = self.encode(sources, source_lengths)
        outputs = self.decode(states, source_lengths, output_lengths, n_positions, shown=shown, project=project)
        return outputs, length_logits

    def encode(self, sources: Tensor, source_lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        """Encode (B, S) padded token ids, `sources`, whose lengths are the (B,) integers `source_lengths`.

        Returns:
            The (B, S, width) states, and (B, max_length + 1) logits of the output length, which are None for CTC.
        """
        states, real = self._encode(sources, source_lengths)
        if self.length_offsets is None:
            return states, None

        # The layer predicts the difference from the source's length, which generalises to rare lengths.
        pooled = (states * real[..., None]).sum(1) / source_lengths[:, None]
        offsets = torch.arange(self.max_length + 1, device=sources.device) - source_lengths[:, None]
        return states, self.length_offsets(pooled).gather(1, offsets + self.max_length)

    def decode(
        self,
        states: Tensor,
        source_lengths: Tensor,
        output_lengths: Tensor,
        n_positions: int | None = None,
        *,
        shown: Tensor | None = None,
        project: bool = True,
    ) -> Tensor:
        """Predict all output positions at once.

        Args:
            states: (B, S, width), from `encode`.
            source_lengths, output_lengths: (B,) integers: each sentence's source tokens and output positions.
            n_positions: The padded output length, M. None takes the longest, which synchronises with a GPU.
            shown: (B, M) token ids that are revealed to the decoder, with `mask` at the other positions.
            project: Whether to apply the output layer, `projection`.

        Returns:
            (B, M, V) logits, or (B, M, width) hidden states if `project` is false.
        """
        source_positions = torch.arange(states.shape[1], device=states.device)
        positions = torch.arange(n_positions or int(output_lengths.max()), device=states.device)
        source_real = source_positions < source_lengths[:, None]

        centres = (positions + 0.5) * (source_lengths / output_lengths)[:, None] - 0.5
        closeness = -(centres[..., None] - source_positions).square().to(states.dtype)
        copied = closeness.masked_fill(~source_real[:, None], -torch.inf).softmax(-1) @ states
        if shown is not None:
            copied = copied.where((shown == self.mask)[..., None], self._embed(shown))
        inputs = copied + sinusoids(positions, self.width).to(copied.dtype)
        outputs: Tensor = self.decoder(inputs, positions < output_lengths[:, None], states, source_real)
        return F.linear(outputs, self.projection) if project else outputs
