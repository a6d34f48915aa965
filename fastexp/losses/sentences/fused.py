"""A loss fused with the output layer. It handles a few sentences at a time, so the full logits are never allocated.

With a reduction, the forward pass also computes the gradients: three matrix products, as for a plain linear layer.
Without one, each sentence may get its own upstream gradient, so the backward pass projects again: a fourth product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.kernels.buffers import empty
from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences.labels import Reduction, Sentences, within
from fastexp.support.errors import ArgumentError

# Each chunk reads the weights twice and updates their gradient, so it must not be much smaller than they are.
CPU_CHUNK_ELEMENTS = 1 << 22
DEVICE_CHUNK_ELEMENTS = 1 << 27
FEWEST_POSITIONS = 512
CPU_TOKENS_PER_PRODUCT = 512
"""MKL is a third faster when it computes the logits of this many vocabulary entries at a time, not all at once."""

Projection = Tensor | tuple[Tensor, Tensor | None]
"""An output layer's (V, D) weight, or that and its (V,) bias."""
Form = Callable[[Tensor, Sentences, bool], Tensor]
"""An optimized implementation: (logits, labels, whether it may overwrite the logits) -> (B,) losses."""


def logits_shape(inputs: Tensor, projection: Projection | None) -> Sequence[int]:
    if projection is None:
        return inputs.shape
    weight, bias = _layer(projection)
    if weight.ndim != 2 or weight.shape[1] != inputs.shape[2]:
        raise ArgumentError(
            f"projection must have shape (V, {inputs.shape[2]}) to match the hidden states, not {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ArgumentError(f"projection must have a bias of shape ({len(weight)},), not {tuple(bias.shape)}.")
    return (*inputs.shape[:2], len(weight))


def project(inputs: Tensor, sentences: Sentences, projection: Projection | None) -> Tensor:
    """Return the full logits, which the reference implementations need."""
    return inputs if projection is None else F.linear(_without_padding(inputs, sentences), *_layer(projection))


def apply_form(
    form: Form, inputs: Tensor, sentences: Sentences, projection: Projection | None, reduction: Reduction
) -> Tensor:
    """Return the (B,) losses. With a `projection` and a reduction, return their sum instead."""
    if projection is None:
        return form(inputs, sentences, False)
    device, given = inputs.device.type, (_without_padding(inputs, sentences), *_layer(projection))
    casts = torch.is_autocast_enabled(device) and inputs.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if casts else None
    if not torch.is_grad_enabled():  # `needs_input_grad` ignores `no_grad`.
        given = tuple(None if tensor is None else tensor.detach() for tensor in given)  # type: ignore[assignment]
    losses: Tensor = _Fused.apply(*given, form, sentences, dtype, reduction != "none")
    return losses


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        form: Form,
        sentences: Sentences,
        dtype: torch.dtype | None,
        sums: bool,
    ) -> Tensor:
        ctx.problem, wanted = (form, sentences, dtype), ctx.needs_input_grad[:3]
        ones = hidden.new_ones(len(hidden), dtype=working_dtype(hidden)) if sums and any(wanted) else None
        losses, ctx.gradients = _sweep(hidden, weight, bias, form, sentences, dtype, ones, wanted)
        ctx.save_for_backward(hidden, weight, bias)
        return losses.sum() if sums else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # A second backward pass recomputes them.
        if gradients is None:
            (hidden, weight, bias), (form, sentences, dtype) = ctx.saved_tensors, ctx.problem
            each = upstream.expand(len(hidden))
            _, gradients = _sweep(hidden, weight, bias, form, sentences, dtype, each, ctx.needs_input_grad[:3])
        else:
            gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in gradients]
        return *gradients, None, None, None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    form: Form,
    sentences: Sentences,
    dtype: torch.dtype | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, Any]:
    """Return the losses and, if `upstream` is given, the `wanted` gradients of `hidden`, `weight` and `bias`."""
    (n_sentences, n_positions, width), vocab_size = hidden.shape, len(weight)
    losses = hidden.new_empty(n_sentences, dtype=working_dtype(hidden))
    gradients = to_hidden, to_weight, to_bias = [
        empty(tensor.shape, losses).zero_() if tensor is not None and is_wanted and upstream is not None else None
        for tensor, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
    ]
    hidden, weight = hidden.to(dtype or hidden.dtype), weight.to(dtype or weight.dtype)
    size = _chunk_size(n_sentences, n_positions, vocab_size, hidden.is_cpu)
    n_tokens = CPU_TOKENS_PER_PRODUCT if hidden.is_cpu else vocab_size
    buffer = empty((size * n_positions, vocab_size), hidden)

    with torch.autocast(hidden.device.type, enabled=False):
        for rows in (slice(start, start + size) for start in range(0, n_sentences, size)):
            states = hidden[rows].flatten(0, 1)
            logits = buffer[: len(states)]
            for some_weights, some_logits in zip(weight.split(n_tokens), logits.split(n_tokens, 1), strict=True):
                torch.mm(states, some_weights.T, out=some_logits)
            if bias is not None:
                logits += bias
            logits = logits.unflatten(0, (-1, n_positions)).detach().requires_grad_(upstream is not None)
            with torch.enable_grad():
                own = form(logits, sentences.rows(rows), True)
            losses[rows] = own
            if upstream is None:
                continue
            slopes = torch.autograd.grad(own, logits, upstream[rows])[0].flatten(0, 1)
            if to_hidden is not None:
                to_hidden[rows] = (slopes @ weight).view(-1, n_positions, width)
            if to_weight is not None and to_weight.dtype == slopes.dtype:
                to_weight.addmm_(slopes.T, states)
            elif to_weight is not None:  # Half precision would round at every chunk.
                to_weight += slopes.T @ states
            if to_bias is not None:
                to_bias += slopes.sum(0, dtype=to_bias.dtype)
    return losses, None if upstream is None else gradients


def _chunk_size(n_sentences: int, n_positions: int, vocab_size: int, is_cpu: bool) -> int:
    """Return the number of sentences per chunk, chosen so that all chunks are about equal."""
    positions = max((CPU_CHUNK_ELEMENTS if is_cpu else DEVICE_CHUNK_ELEMENTS) // vocab_size, FEWEST_POSITIONS)
    n_chunks = max(-(-n_sentences // max(positions // max(n_positions, 1), 1)), 1)
    return max(-(-n_sentences // n_chunks), 1)


def _layer(projection: Projection) -> tuple[Tensor, Tensor | None]:
    if not isinstance(projection, Tensor | tuple | list):
        raise ArgumentError(f"projection must be a weight, or (weight, bias); not a {type(projection).__name__}.")
    return (projection, None) if isinstance(projection, Tensor) else projection


def _without_padding(hidden: Tensor, sentences: Sentences) -> Tensor:
    """Zero the padded states. A NaN there would reach the weight's gradient even when multiplied by zero."""
    return hidden.where(within(sentences.input_lengths, hidden.shape[1])[..., None], 0)
