"""An autoregressive Transformer, the baseline that non-autoregressive models are measured against."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.models.transformer import EncoderDecoder, position_bias
from fastexp.protocols import LossMembers, Side


class KeyValueCache:
    """Each decoder layer's keys and values, as (2, rows, heads, positions, width / heads), between steps."""

    def __init__(self) -> None:
        self._of_sources: dict[int, Tensor] = {}
        self._of_prefixes: dict[int, Tensor] = {}

    def of_sources(self, layer: int, project: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        if layer not in self._of_sources:
            self._of_sources[layer] = project(states).contiguous()
        return self._of_sources[layer]

    def extended(self, layer: int, newest: Tensor) -> Tensor:
        earlier = self._of_prefixes.get(layer)
        self._of_prefixes[layer] = newest if earlier is None else torch.cat([earlier, newest], 3)
        return self._of_prefixes[layer]

    def keep(self, prefixes: Tensor, sources: Tensor | None = None) -> None:
        """Keep the rows of those prefixes, in that order, and if given, only those sources."""
        self._of_prefixes = {k: both.index_select(1, prefixes) for k, both in self._of_prefixes.items()}
        if sources is not None:
            self._of_sources = {k: both.index_select(1, sources) for k, both in self._of_sources.items()}


class AutoregressiveTransformer(EncoderDecoder):
    """A Transformer that predicts one token after another. Its layers and their arguments are `NATransformer`'s.

    Args:
        impl: How `next_logits` decodes: "reference" computes every position again at each step, and "optimized" only
            the newest, from cached keys and values. It also trains with the kernels of `NATransformer`.
    """

    heads = ("tokens",)

    def __init__(
        self,
        vocab_size: int,
        *,
        width: int = 128,
        ffn_width: int = 256,
        n_heads: int = 4,
        encoder_layers: int = 2,
        decoder_layers: int = 2,
        dropout: float = 0.0,
        impl: Side = "optimized",
    ) -> None:
        super().__init__(vocab_size, width, ffn_width, n_heads, encoder_layers, decoder_layers, dropout, impl)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    @property
    def backend_used(self) -> str:
        """How it decodes: "recomputed" or "cached"."""
        return "cached" if self.is_fused else "recomputed"

    @staticmethod
    def fits_loss(loss_class: Any) -> bool:
        """Return false for a loss that aligns, since the targets are predicted in order."""
        return LossMembers(loss_class).align is None

    def forward(self, sources: Tensor, source_lengths: Tensor, prefixes: Tensor) -> Tensor:
        """Return the (B, T, V) logits of the token after each position of the (B, T) ids `prefixes`."""
        states, real = self._encode(sources, source_lengths)
        return F.linear(self.decoder(self._embed_in_order(prefixes), None, states, real), self.projection)

    def encode(self, sources: Tensor, source_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Encode (B, S) padded ids of those (B,) lengths. Return (B, S, width) states, and (B, S) which are real."""
        return self._encode(sources, source_lengths)

    def next_logits(self, states: Tensor, real: Tensor, prefixes: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        """Return the (B, K, V) logits of the token that follows each prefix.

        Args:
            states, real: From `encode`.
            prefixes: (B, K, T) ids: K hypotheses for each source.
            cache: What the calls for the shorter prefixes have left. None computes every position, on either side.
        """
        if cache is None or not self.is_fused:
            beam = prefixes.shape[1]
            context = states.repeat_interleave(beam, 0), real.repeat_interleave(beam, 0)
            last = self.decoder(self._embed_in_order(prefixes.flatten(0, 1)), None, *context)[:, -1]
        else:
            last = self._newest_position(states, real, prefixes, cache)
        return F.linear(last, self.projection).view(*prefixes.shape[:2], -1)

    def _newest_position(self, states: Tensor, real: Tensor, prefixes: Tensor, cache: KeyValueCache) -> Tensor:
        position = prefixes.shape[2] - 1
        x = self._embed_in_order(prefixes[..., -1].reshape(-1, 1), position)
        bias, real = position_bias(position + 1, self.decoder.habits)[None, :, -1:].to(x.dtype), real[:, None, None]
        layer: Any
        for k, layer in enumerate(self.decoder.layers):
            own, cross, normed = layer.self_attention, layer.cross_attention, layer.self_norm(x)
            x = x + own.attend(normed, cache.extended(k, own.keys_and_values(normed)), bias)
            # A source's hypotheses ask as K queries of one row, so its keys and values are never copied.
            queries = layer.cross_norm(x).view(len(states), -1, self.width)
            x = x + cross.attend(queries, cache.of_sources(k, cross.keys_and_values, states), real).view_as(x)
            x = x + layer.feed_forward(x)
        last: Tensor = self.decoder.norm(x)
        return last
