"""Where a training step can be seen from outside the script: forward and backward passes, clipping and optimizers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .messages import Channel
from .settings import Settings

CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


def replace(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    """`patch` gets the original first. Compiled code leaves its graph to call it."""
    original = getattr(owner, name)
    setattr(
        owner, name, wraps(original)(torch.compiler.disable(lambda *args, **kwargs: patch(original, *args, **kwargs)))
    )


class StepHooks:
    """Calls its methods around the outermost backward pass and optimizer step. Each of those ends with a tick."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.channel = settings, Channel(settings.socket)
        self.n_ticks = 0
        self._in_backward = self._in_update = False
        self._optimizer_depth = 0

    def install(self) -> None:
        replace(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._enter_optimizer))
        register_optimizer_step_post_hook(torch.compiler.disable(self._leave_optimizer))

    @property
    def is_busy(self) -> bool:
        """In a recomputed forward pass, in a closure's second call, or in a process that does not train."""
        is_worker = self.channel.is_inherited or torch.utils.data.get_worker_info() is not None
        return self._in_backward or self._in_update or is_worker

    def before_backward(self, tensors: Any) -> None: ...
    def after_backward(self) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def tick(self) -> None: ...

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy:
            return original(tensors, *args, **kwargs)
        self.before_backward(tensors)
        self._in_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
        self.n_ticks += 1
        self.after_backward()
        return self.tick()

    def _enter_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._optimizer_depth += 1
        if self._optimizer_depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def observed(*args: Any, **kwargs: Any) -> Any:  # The gradients exist only once the closure has run.
            loss = closure(*args, **kwargs)
            self._begin_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    def _begin_update(self, optimizer: Optimizer) -> None:
        if not self._in_update:
            self.before_update(optimizer)
            self._in_update = True

    def _leave_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._optimizer_depth -= 1
        if not self._optimizer_depth:
            self._in_update = False
            self.n_ticks += 1
            self.after_update(optimizer)
            self.tick()


def watch_modules(observe: Callable[[nn.Module, Any], Any]) -> None:
    """Call `observe(module, arguments)` before each outermost module call. It may return a function for the output.

    A global forward hook would run inside compiled code. So the call itself is replaced, and put back while it runs.
    """
    base: Any = nn.Module
    original = base.__call__
    around = torch.compiler.disable(observe)

    @contextmanager
    def put_back() -> Iterator[None]:
        base.__call__ = original
        try:
            yield
        finally:
            base.__call__ = call

    @wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or threading.current_thread() is not threading.main_thread():
            return original(module, *args, **kwargs)
        finish = around(module, (args, kwargs))
        if finish is None:
            return original(module, *args, **kwargs)
        with put_back():
            output = original(module, *args, **kwargs)
        torch.compiler.disable(finish)(output)
        return output

    base.__call__ = call


def watch_clipping(before: Callable[[], None], after: Callable[[], None]) -> None:
    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        norm = original(*args, **kwargs)
        after()
        return norm

    for name in CLIPPERS:
        for module in (nn.utils, nn.utils.clip_grad):
            if hasattr(module, name):
                replace(module, name, clip)
