"""The time of the loss alone, which lies inside the phases `forward` and `backward`."""

from typing import Any

from torch import Tensor, nn

from fastexp.engine.stopwatch import Stopwatch

LOSS_SPAN = "loss"
TIMED_STEPS = 200
"""The first ones only, since the hooks slow a small model's step by a few percent."""


def time_loss(loss: nn.Module, watch: Stopwatch) -> None:
    """Its backward pass lasts from its own gradient to that of its first input which has one."""
    starts: list[Any] = []

    def start(*_: Any) -> None:
        starts.append(watch.mark())

    def stop(*_: Any) -> None:
        if starts:
            watch.add_span(LOSS_SPAN, starts.pop())

    def before_forward(*_: Any) -> None:
        if watch.n_laps < TIMED_STEPS:
            start()
        else:
            for hook in hooks:
                hook.remove()

    def after_forward(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        stop()
        sources = [value for value in inputs if isinstance(value, Tensor) and value.grad_fn]
        if sources and isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(start)
            sources[0].register_hook(stop)

    hooks = loss.register_forward_pre_hook(before_forward), loss.register_forward_hook(after_forward)
