"""Stacked bidirectional GRUs.

On the CPU, torch's GRU records a dozen small operations for each time step and direction. The optimized one steps
both directions at once, and leaves all that is not recurrent to a few large operations.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastexp.kernels.operators import Operator
from fastexp.models.fused import has_kernels


class BiGRU(nn.Module):
    """Stacked one-layer GRUs. In a multi-layer nn.GRU, cuDNN's dropout would ignore the seed set for each step."""

    def __init__(self, n_inputs: int, width: int, n_layers: int, dropout: float, *, fused: bool) -> None:
        super().__init__()
        kind = _FusedGRU if fused else nn.GRU
        self.layers = nn.ModuleList(
            kind(2 * width if k else n_inputs, width, batch_first=True, bidirectional=True) for k in range(n_layers)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        """Map (B, T, n_inputs) to (B, T, 2 * width)."""
        for k, layer in enumerate(self.layers):
            # A dropout mask follows the memory layout, which the two forms must therefore share.
            states = layer(self.dropout(states) if k else states)[0].contiguous()
        return states


class _FusedGRU(nn.GRU):
    def forward(self, inputs: Any, first: Any = None) -> Any:
        if first is not None or not (self.training and has_kernels(inputs)):
            return super().forward(inputs, first)
        states = _both_directions(self, inputs)
        return states, torch.stack([states[:, -1, : self.hidden_size], states[:, 0, self.hidden_size :]])


def _both_directions(layer: nn.Module, inputs: Tensor) -> Tensor:
    def both(name: str) -> Tensor:
        return torch.stack([getattr(layer, f"{name}_l0"), getattr(layer, f"{name}_l0_reverse")])

    in_time = inputs.transpose(0, 1)
    in_order = torch.stack([in_time, in_time.flip(0)])
    projected = torch.baddbmm(both("bias_ih")[:, None], in_order.flatten(1, 2), both("weight_ih").mT)
    states = RECUR(projected.unflatten(1, in_time.shape[:2]), both("weight_hh"), both("bias_hh"))[0]
    forwards, backwards = states[:, 1:]
    return torch.cat([forwards.transpose(0, 1), backwards.flip(0).transpose(0, 1)], -1)


def _buffers(projected: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n_steps, n_rows, n_gates = projected.shape[1:]
    gates = projected.new_empty(n_steps, 2, n_rows, n_gates)
    return projected.new_zeros(2, n_steps + 1, n_rows, n_gates // 3), gates, torch.empty_like(gates)


def _recur(projected: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Take (2, T, B, 3H) projected inputs. Return the states from the zero one on, the gates, and W h + b."""
    states, gates, recurrent = _buffers(projected)
    width, weight, bias = weight.shape[2], weight.mT.contiguous(), bias[:, None]
    gates.copy_(projected.transpose(0, 1))
    parts = gates[..., : 2 * width], *gates.split(width, -1), recurrent, *recurrent.split(2 * width, -1)
    state, *later = states.unbind(1)
    for switches, reset, update, new, product, to_switches, to_new, following in zip(*parts, later, strict=True):
        torch.baddbmm(bias, state, weight, out=product)
        switches.add_(to_switches).sigmoid_()
        state = torch.lerp(new.addcmul_(reset, to_new).tanh_(), state, update, out=following)
    return states, gates, recurrent


def _gradients(
    upstream: Tensor, weight: Tensor, states: Tensor, gates: Tensor, recurrent: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (reset, update, new), before = gates.chunk(3, -1), states[:, :-1]
    # Each gate's gradient is the state's, times a factor that is known beforehand.
    by_new = (1 - update) * (1 - new * new)
    by_reset = by_new * recurrent.chunk(3, -1)[2] * reset * (1 - reset)
    by_update = (before.transpose(0, 1) - new) * update * (1 - update)
    of_recurrent = torch.stack([by_reset, by_update, by_new * reset], -2)
    of_states = upstream.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    parts = of_recurrent, of_recurrent.flatten(-2), update, of_states[1:], of_states[1:, ..., None, :], of_states[:-1]
    for factors, of_product, kept, of_state, for_each_gate, of_earlier in reversed([*zip(*parts, strict=True)]):
        factors.mul_(for_each_gate)
        of_earlier.addcmul_(of_state, kept).baddbmm_(of_product, weight)
    of_products = of_recurrent.flatten(-2).transpose(0, 1).contiguous()
    of_weight, of_bias = of_products.flatten(1, 2).mT @ before.flatten(1, 2), of_products.sum((1, 2))
    of_products.chunk(3, -1)[2].copy_((by_new * of_states[1:]).transpose(0, 1))  # The inputs' part has no reset gate.
    return of_products, of_weight, of_bias


def _fake_gradients(upstream: Tensor, weight: Tensor, states: Tensor, gates: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    return tuple(gates.new_empty(shape) for shape in (gates.transpose(0, 1).shape, weight.shape, weight.shape[:2]))


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[1], *output)


GRADIENTS = Operator(
    "gru_backward",
    "(Tensor upstream, Tensor weight, Tensor states, Tensor gates, Tensor recurrent) -> (Tensor, Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
RECUR = Operator(
    "gru",
    "(Tensor projected, Tensor weight, Tensor bias) -> (Tensor, Tensor, Tensor)",
    _recur,
    _buffers,
    _keep,
    lambda ctx, upstream: GRADIENTS(upstream, *ctx.saved_tensors),
)
