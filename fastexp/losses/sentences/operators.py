"""The optimized sequence losses as torch operators, which `torch.compile` keeps whole in its graph.

An operator checks the labels' values itself, and picks its backend, since a compiled graph could do neither.
"""

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from fastexp.kernels.buffers import empty
from fastexp.kernels.operators import Operator
from fastexp.losses.precision import working_dtype
from fastexp.losses.sentences import fused
from fastexp.losses.sentences.form import Alignment, Form, empty_state
from fastexp.losses.sentences.fused import Projection
from fastexp.losses.sentences.labels import Reduction, Sentences

LABELS = "Tensor targets, Tensor input_lengths, Tensor target_lengths, Tensor? observed"
N_LABELS = len(Sentences._fields)
LAYER = "Tensor hidden, Tensor weight, Tensor? bias"
FUSING = "ScalarType? dtype, bool wants_hidden, bool wants_weight, bool wants_bias"


class Operators:
    """Defines fastexp::NAME and NAME_fused, each with its NAME..._backward, and NAME_alignment.

    Args:
        make_form: It takes the device, and then the options that the operators have last.
        waits_for_host: Whether the loss cannot be part of a CUDA graph.
    """

    def __init__(self, name: str, make_form: Callable[..., Form], *, waits_for_host: bool) -> None:
        self._make_form = make_form
        _, *parameters = inspect.signature(make_form).parameters.values()
        options = ", ".join(f"{parameter.annotation.__name__} {parameter.name}" for parameter in parameters)

        def operator(suffix: str, arguments: str, n_results: int, run: Any, fake: Any, *autograd: Any) -> Any:
            results = "Tensor" if n_results == 1 else f"({', '.join(['Tensor'] * n_results)})"
            schema = f"({arguments}, {options}) -> {results}"
            return Operator(name + suffix, schema, run, fake, *autograd, waits_for_host=waits_for_host)

        self._alignment = operator("_alignment", f"Tensor logits, {LABELS}", 2, self._align, _fake_alignment)
        self._backward = operator(
            "_backward",
            "Tensor upstream, Tensor logits, Tensor targets, Tensor state",
            1,
            self._gradient,
            _fake_gradient,
        )
        self._loss = operator(
            "", f"Tensor logits, {LABELS}, str reduction", 2, self._forward, _fake_loss, _keep, self._differentiate
        )
        sweep = f"{LAYER}, {LABELS}, str reduction, {FUSING}"
        self._fused_backward = operator("_fused_backward", f"Tensor upstream, {sweep}", 4, self._sweep, _fake_sweep)
        self._fused = operator(
            "_fused", sweep, 4, self._fused_forward, _fake_fused, _keep_fused, self._differentiate_fused
        )

    def loss(
        self, inputs: Tensor, sentences: Sentences, projection: Projection | None, reduction: Reduction, *options: Any
    ) -> Tensor:
        if projection is None:
            return cast(Tensor, self._loss(inputs, *sentences, reduction, *options)[0])
        layer, device = (inputs, *fused.weight_and_bias(inputs, projection)), inputs.device.type
        casts = torch.is_autocast_enabled(device) and inputs.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if casts else None
        wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in layer]
        return cast(Tensor, self._fused(*layer, *sentences, reduction, dtype, *wanted, *options)[0])

    def alignment(self, logits: Tensor, sentences: Sentences, *options: Any) -> Alignment:
        return Alignment(*self._alignment(logits.detach(), *sentences, *options))

    def _align(self, logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        sentences, options = _labels(arguments)
        return tuple(self._make_form(logits.device, *options).align(logits, sentences))

    def _forward(self, logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        sentences, (reduction, *options) = _labels(arguments)
        return self._make_form(logits.device, *options).forward(logits, sentences, reduction)

    def _differentiate(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (self._backward(upstream, *ctx.saved_tensors, *ctx.options),)

    def _gradient(self, upstream: Tensor, logits: Tensor, targets: Tensor, state: Tensor, *options: Any) -> Tensor:
        form, gradient = self._make_form(logits.device, *options), empty(logits.shape, logits)
        form.write_gradient(logits, targets, state, upstream.expand(len(logits)), gradient)
        return gradient

    def _fused_forward(self, hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        """With a reduction, it also returns the gradients for an upstream gradient of 1."""
        is_reduced = arguments[2 + N_LABELS] != "none"
        return self._sweep(hidden.new_ones((), dtype=working_dtype(hidden)) if is_reduced else None, hidden, *arguments)

    def _sweep(
        self, upstream: Tensor | None, hidden: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any
    ) -> tuple[Tensor, ...]:
        sentences, (reduction, dtype, *rest) = _labels(arguments)
        form, wanted = self._make_form(hidden.device, *rest[3:]), rest[:3]
        return fused.sweep(form, hidden, weight, bias, sentences, reduction, dtype, upstream, wanted)

    def _differentiate_fused(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors, gradients = ctx.saved_tensors[: 3 + N_LABELS], ctx.saved_tensors[3 + N_LABELS :]
        if gradients and not torch.is_grad_enabled():
            gradients = [gradient * upstream for gradient in gradients]
        else:  # With create_graph=True, this operator refuses the second derivative, where a product would make it 0.
            gradients = self._fused_backward(upstream, *tensors, *ctx.options)[1:]
        return tuple(gradient if wants else None for gradient, wants in zip(gradients, ctx.options[2:5], strict=True))


def _labels(arguments: tuple[Any, ...]) -> tuple[Sentences, tuple[Any, ...]]:
    return Sentences(*arguments[:N_LABELS]), arguments[N_LABELS:]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.options = inputs[2 + N_LABELS :]


def _keep_fused(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, gradients = inputs[3 + N_LABELS :], output[1:]
    ctx.save_for_backward(*inputs[: 3 + N_LABELS], *(gradients if ctx.options[0] != "none" else ()))


def _empty_loss(inputs: Tensor, reduction: str) -> Tensor:
    return inputs.new_empty(inputs.shape[:1] if reduction == "none" else (), dtype=working_dtype(inputs))


def _fake_alignment(logits: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return targets.new_empty(logits.shape[:2]), targets.new_empty(targets.shape)


def _fake_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    sentences, (reduction, *_) = _labels(arguments)
    return _empty_loss(logits, reduction), empty_state(logits, sentences.targets)


def _fake_gradient(upstream: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _fake_fused(hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _fake_sweep(hidden if arguments[2 + N_LABELS] != "none" else None, hidden, *arguments)


def _fake_sweep(upstream: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    layer, (reduction, _, *wanted) = arguments[:3], arguments[3 + N_LABELS : 8 + N_LABELS]
    loss = _empty_loss(layer[0], reduction)
    return loss, *map(loss.new_empty, fused.gradient_shapes(layer, upstream, wanted))
