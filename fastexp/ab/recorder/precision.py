"""Mixed precision: turning it off, and seeing through a GradScaler."""

from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .hooks import replace


class Precision:
    def __init__(self, in_float32: bool) -> None:
        self.lower: str | None = None
        """The dtype that the script asks for in place of float32."""
        self.scale = 1.0
        self.overflowed = False
        self._in_float32 = in_float32
        self._unscaled: set[int] = set()

    def install(self) -> None:
        original = torch.autocast.__init__

        @wraps(original)
        def init(context: Any, *args: Any, **kwargs: Any) -> None:
            original(context, *args, **kwargs)
            if getattr(context, "_enabled", False) and context.fast_dtype.itemsize < 4:
                self.lower = str(context.fast_dtype).removeprefix("torch.")
                context._enabled = not self._in_float32

        torch.autocast.__init__ = init  # type: ignore[method-assign, assignment]
        replace(torch.amp.GradScaler, "scale", self._scale)
        replace(torch.amp.GradScaler, "unscale_", self._unscale)
        replace(torch.amp.GradScaler, "update", self._update)

    def look_at_tf32(self) -> None:
        """A script sets this before its first forward pass."""
        if not torch.cuda.is_initialized():
            return
        with suppress(RuntimeError):  # torch refuses these flags once a script has used its newer ones.
            if torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32:
                self.lower = self.lower or "float16"  # Both have 10 bits.
            if self._in_float32:
                torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def scale_of(self, parameter: Tensor) -> float:
        """The factor that its gradient carries now."""
        return 1.0 if id(parameter) in self._unscaled else self.scale

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        self.scale, self._unscaled = scaler.get_scale(), set()
        return scaled

    def _unscale(self, original: Any, scaler: Any, optimizer: Optimizer) -> None:
        original(scaler, optimizer)
        self._unscaled |= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

    def _update(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kwargs)
        self.overflowed |= scaler.get_scale() < before
        self.scale = 1.0
