"""Where a training step can be seen from outside the script. It runs in users' processes, and needs only torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes


def replace(owner: Any, name: str, patch: Callable[..., Any], *, traceable: bool = False) -> None:
    # `patch` gets the original first. Unless it is traceable, compiled code leaves its graph to call it.
    original = getattr(owner, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    function = wraps(original)(patched if traceable else torch.compiler.disable(patched))
    setattr(owner, name, function)
    if operator := torch.jit._builtins._find_builtin(original):  # TorchScript knows torch's functions by identity.
        torch.jit._builtins._register_builtin(function, operator)


@contextmanager
def unseen() -> Iterator[None]:
    """Hide the block from every mode, for the recorder's own arithmetic."""
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


class StepHooks:
    """Calls its methods around the outermost backward pass and optimizer step.

    Each backward pass ends with a tick. Until there has been one, each optimizer step does.
    """

    def __init__(self) -> None:
        self.n_ticks = self.rank = 0
        self.n_ranks = 1
        self.in_backward = self.in_update = self._has_backward = False
        self._optimizer_depth = 0

    def install(self) -> None:
        replace(torch.autograd, "backward", self._backward)
        self._handles = (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._enter_optimizer)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._leave_optimizer)),
        )

    @property
    def is_busy(self) -> bool:
        """In a recomputed forward pass, in a closure's second call, or in a loader's worker."""
        return self.in_backward or self.in_update or torch.utils.data.get_worker_info() is not None

    def before_backward(self, tensors: Any) -> None: ...
    def after_backward(self) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...

    def tick(self) -> None:
        self.n_ticks += 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.n_ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy:
            return original(tensors, *args, **kwargs)
        with unseen():
            self.before_backward(tensors)
        self.in_backward = self._has_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self.in_backward = False
        self.tick()
        with unseen():
            return self.after_backward()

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
        if not self.in_update:
            if not self._has_backward:
                self.tick()
            with unseen():
                self.before_update(optimizer)
            self.in_update = True

    def _leave_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._optimizer_depth -= 1
        if not self._optimizer_depth:
            self.in_update = False
            with unseen():
                self.after_update(optimizer)


def watch_modules(
    observe: Callable[[nn.Module, Any, Any], Any],
    sees_layers: Callable[[], bool],
    may_compile: Callable[[], bool] = lambda: True,
) -> None:
    """Call `observe(module, args, kwargs)` before each module call. It may return a function for the output.

    A global forward hook would run inside compiled code. So the call itself is replaced, and unless `sees_layers()`,
    it is put back while the outermost module runs. That costs up to a millisecond, so unless `may_compile()`, the
    layers only pass through it.
    """
    base: Any = nn.Module
    original, is_passing = base.__call__, False
    before, after = torch.compiler.disable(observe), torch.compiler.disable(lambda finish, output: finish(output))

    @wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_passing
        if torch.compiler.is_compiling() or is_passing or threading.current_thread() is not threading.main_thread():
            return original(module, *args, **kwargs)
        finish, output = before(module, args, kwargs), None
        if finish is None:
            return original(module, *args, **kwargs)
        is_passing = not sees_layers()
        hides = is_passing and may_compile()
        if hides:
            base.__call__ = original
        try:
            output = original(module, *args, **kwargs)
        finally:
            is_passing = False
            if hides:
                base.__call__ = call
            after(finish, output)
        return output

    base.__call__ = call
