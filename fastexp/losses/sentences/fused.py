"""A loss fused with the output layer. It handles a few sentences at a time, so the full logits are never allocated.

With a reduction, the forward pass also computes the gradients: three matrix products, as for a plain linear layer.
Without one, each sentence may get its own upstream gradient, so the backward pass projects again: a fourth product.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.kernels.buffers import empty
from fastexp.kernels.threads import PRODUCTS_PER_ELEMENT, in_parts
from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.form import Form
from fastexp.losses.sentences.labels import Reduction, Sentences, within
from fastexp.support.errors import ArgumentError

# Each chunk reads the weights twice and updates their gradient, so it must not be much smaller than they are.
CPU_CHUNK_ELEMENTS = 1 << 22
DEVICE_CHUNK_ELEMENTS = 1 << 27
FEWEST_POSITIONS = 256
CPU_TOKENS_PER_PRODUCT = 256
"""MKL is a third faster when each thread computes the logits of this many vocabulary entries at a time."""

Projection = Tensor | tuple[Tensor, Tensor | None]
"""An output layer's (V, D) weight, or that and its (V,) bias."""


def weight_and_bias(hidden: Tensor, projection: Projection) -> tuple[Tensor, Tensor | None]:
    if not isinstance(projection, (Tensor, tuple, list)):
        raise ArgumentError(f"projection must be a weight, or (weight, bias); not a {type(projection).__name__}.")
    weight, bias = (projection, None) if isinstance(projection, Tensor) else projection
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[2]:
        raise ArgumentError(
            f"projection must have shape (V, {hidden.shape[2]}) to match the hidden states, not {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ArgumentError(f"projection must have a bias of shape ({len(weight)},), not {tuple(bias.shape)}.")
    return weight, bias


def project(inputs: Tensor, sentences: Sentences, projection: Projection | None) -> Tensor:
    """Return the full logits, which the reference implementations need."""
    if projection is None:
        return inputs
    return F.linear(_without_padding(inputs, sentences), *weight_and_bias(inputs, projection))


def gradient_shapes(
    layer: Sequence[Tensor | None], upstream: Tensor | None, wanted: Sequence[bool]
) -> list[Sequence[int]]:
    """An operator must return a tensor even for a gradient that is not wanted, so that one is empty."""
    return [
        tensor.shape if tensor is not None and upstream is not None and is_wanted else (0,)
        for tensor, is_wanted in zip(layer, wanted, strict=True)
    ]


def sweep(
    form: Form,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sentences: Sentences,
    reduction: Reduction,
    dtype: torch.dtype | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Return the loss and, if `upstream` is given, the `wanted` gradients of `hidden`, `weight` and `bias`."""
    (n_sentences, n_positions, width), vocab_size = hidden.shape, len(weight)
    sentences = form.checked((n_sentences, n_positions, vocab_size), sentences)
    count = form.divisor(sentences, reduction)
    losses = hidden.new_empty(n_sentences, dtype=working_dtype(hidden))
    shapes = gradient_shapes((hidden, weight, bias), upstream, wanted)
    to_hidden, to_weight, to_bias = (empty(shape, losses).zero_() for shape in shapes)
    factors = (upstream / count).expand(n_sentences) if upstream is not None and any(wanted) else None

    hidden, weight = _without_padding(hidden, sentences).to(dtype or hidden.dtype), weight.to(dtype or weight.dtype)
    size = _chunk_size(n_sentences, n_positions, vocab_size, hidden.is_cpu)
    buffer = empty((size * n_positions, vocab_size), hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in (slice(start, start + size) for start in range(0, n_sentences, size)):
            states, labels = hidden[rows].flatten(0, 1), sentences.rows(rows)
            table = buffer[: len(states)]  # It holds the logits, and then their gradient.
            _project(states, weight, table)
            if bias is not None:
                table += bias
            logits = table.unflatten(0, (-1, n_positions))
            losses[rows], state = form.solve(logits, labels)
            if factors is None:
                continue
            form.write_gradient(logits, labels.targets, state, factors[rows], logits)
            if to_hidden.numel():
                to_hidden[rows] = torch.mm(table, weight).view(-1, n_positions, width)
            if to_weight.numel() and to_weight.dtype == table.dtype:
                to_weight.addmm_(table.T, states)
            elif to_weight.numel():  # Half precision would round at every chunk.
                to_weight += torch.mm(table.T, states)
            if to_bias.numel():
                to_bias += table.sum(0, dtype=to_bias.dtype)
    return losses if reduction == "none" else losses.sum() / count, to_hidden, to_weight, to_bias


def _project(states: Tensor, weight: Tensor, logits: Tensor) -> None:
    n_tokens = CPU_TOKENS_PER_PRODUCT if states.is_cpu else len(weight)
    tiles = list(zip(weight.T.split(n_tokens, 1), logits.split(n_tokens, 1), strict=True))
    is_inference = torch.is_inference_mode_enabled()

    def multiply(start: int, stop: int) -> None:
        with torch.inference_mode(is_inference), torch.no_grad():  # Each thread has its own modes.
            for some_weights, some_logits in tiles[start:stop]:
                torch.mm(states, some_weights, out=some_logits)

    in_parts(multiply, len(tiles), states.numel() * n_tokens // PRODUCTS_PER_ELEMENT)


def _chunk_size(n_sentences: int, n_positions: int, vocab_size: int, is_cpu: bool) -> int:
    """Return the number of sentences per chunk, chosen so that all chunks are about equal."""
    positions = max((CPU_CHUNK_ELEMENTS if is_cpu else DEVICE_CHUNK_ELEMENTS) // vocab_size, FEWEST_POSITIONS)
    n_chunks = max(-(-n_sentences // max(positions // max(n_positions, 1), 1)), 1)
    return max(-(-n_sentences // n_chunks), 1)


def _without_padding(hidden: Tensor, sentences: Sentences) -> Tensor:
    """Zero the padded states. A NaN there would reach the weight's gradient even when multiplied by zero."""
    return hidden.where(within(sentences.input_lengths, hidden.shape[1])[..., None], 0)
