"""Widening every float, noting the precision that a script asks for, and seeing through a GradScaler."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from ...support.devices import Family, allow_tf32, allows_tf32
from ...support.operations import with_float32_counters, written_arguments
from ...support.step_hooks import replace
from .draws import Draws

aten = torch.ops.aten
CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
MOST_CONSTANTS = 64


class Precision(TorchDispatchMode):
    """As a dispatch mode, it widens the arguments of every operation, and hands the random ones to `draws`."""

    supports_higher_order_operators = True

    def __init__(self, dtype: str | None, draws: Draws, is_training: Callable[[], bool]) -> None:
        super().__init__()
        self.dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None
        self.used: set[str] = set()
        """The dtypes of autocast and of the weights; also tfloat32, and scaler."""
        self.casts: set[str] = set()
        """The half-precision dtypes that a widened script asked for."""
        self.constants: set[float] = set()
        """The sums of narrow tensors from outside torch. Widening cannot undo their rounding."""
        self.scale = 1.0
        self.overflowed = self.reads_memory = False
        self._draws, self._is_training = draws, is_training
        self._unscaled: set[int] = set()
        self._families: set[Family] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It costs time, and compiled code runs eagerly under this mode.

    def install(self) -> None:
        replace(torch.autocast, "__init__", self._autocast, traceable=True)
        for name in ("scale", "unscale_", "step", "update"):
            replace(torch.amp.GradScaler, name, getattr(self, f"_scaler_{name.strip('_')}"))
        if self.dtype or self._draws.kind == "by_feature":
            torch.compiler.set_stance("force_eager")
            self.__enter__()
        if not self.dtype:
            return
        torch.set_default_dtype(self.dtype)
        # At dispatch it is too late for these: a cast would always copy, and a constant would be rounded already.
        for owner, name in [(torch, "set_default_dtype"), (torch, "tensor"), (torch, "as_tensor"), (Tensor, "to")]:
            replace(owner, name, self._with_wide_dtypes, traceable=True)
        for name, dtype in CASTS.items():
            setattr(Tensor, name, lambda x, dtype=dtype, **options: x.to(dtype, **options))
        replace(Tensor, "data_ptr", self._data_ptr, traceable=True)
        nn.modules.module.register_module_parameter_registration_hook(self._widen_in_place)
        nn.modules.module.register_module_buffer_registration_hook(self._widen_in_place)

    def note(self, name: str, weight: Tensor) -> None:
        self.used.add(str(weight.dtype).removeprefix("torch."))
        if weight.is_cuda:
            self._families.add("conv" if weight.ndim > 2 else "rnn" if "weight_hh_l" in name else "matmul")

    def follow_tf32(self) -> None:
        """Note whether the model may now use TF32, or if the script is widened, turn that off."""
        if any(map(allows_tf32, self._families)):
            if self.dtype:
                allow_tf32(False)
            else:
                self.used.add("tfloat32")

    def scale_of(self, parameter: Tensor) -> float:
        """Return the factor that its gradient carries now."""
        return 1.0 if id(parameter) in self._unscaled else self.scale

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept, is_random = _traits(operation)
        kwargs = kwargs or {}
        if self.dtype and operation is aten.view.dtype and args[0].dtype == self.dtype and args[1].itemsize > 1:
            if not args[1].is_floating_point:
                raise RuntimeError("The script reinterprets the bits of a float, so it cannot be widened.")
            return aten.alias(args[0])
        # Loading and copying begin with an empty tensor, which then takes over a storage of its own dtype.
        is_shell = operation in (aten.empty.memory_format, aten.new_empty.default) and args[-1] in ([0], [])
        if self.dtype and kept is not None and not is_shell:
            args = [value if k in kept else self._widen(value) for k, value in enumerate(args)]
            kwargs = {name: value if name == "out" else self._widen(value) for name, value in kwargs.items()}
            args, kwargs = with_float32_counters(operation, args, kwargs)
        return self._draws.draw(operation, args, kwargs) if is_random else operation(*args, **kwargs)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype == self.dtype or (dtype := self._wider(value.dtype)) == value.dtype:
                return value
            value = value.to(dtype)
            if len(self.constants) < MOST_CONSTANTS and type(value) is Tensor and not value.is_meta:
                self.constants.add(value.abs().sum().item())
            return value
        if isinstance(value, list):
            return list(map(self._widen, value))
        return self._wider(value) if isinstance(value, torch.dtype) else value

    def _wider(self, dtype: torch.dtype) -> torch.dtype:
        if not self.dtype:
            return dtype
        if dtype.is_complex:
            return torch.promote_types(dtype, self.dtype)
        if dtype.is_floating_point and dtype.itemsize == 2:
            self.casts.add(str(dtype).removeprefix("torch."))
        return self.dtype if dtype.is_floating_point and 1 < dtype.itemsize < self.dtype.itemsize else dtype

    def _with_wide_dtypes(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("dtype"), torch.dtype):
            kwargs["dtype"] = self._wider(kwargs["dtype"])
        return original(*(self._wider(x) if isinstance(x, torch.dtype) else x for x in args), **kwargs)

    def _widen_in_place(self, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if type(tensor) in (Tensor, nn.Parameter) and tensor is not None and self._wider(tensor.dtype) != tensor.dtype:
            tensor.data = tensor.data.to(self._wider(tensor.dtype))

    def _data_ptr(self, original: Any, tensor: Tensor) -> Any:
        """Code that gets a bare address may read float64 as float32, and raise no error."""
        self.reads_memory |= self._is_training() and not sys._getframe(2).f_globals["__name__"].startswith("torch.")
        return original(tensor)

    def _autocast(self, original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if not torch.compiler.is_compiling() and getattr(context, "_enabled", False):
            self.used.add(str(context.fast_dtype).removeprefix("torch."))
            context._enabled = not self.dtype

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        # A scaler's kernels need their scale in float32. It is a power of two, so it rounds nothing.
        dtype, self.dtype = self.dtype, None
        try:
            yield
        finally:
            self.dtype = dtype

    def _scaler_scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        with self._suspended():
            scaled = original(scaler, *args, **kwargs)
        self.scale, self._unscaled = scaler.get_scale(), set()
        self.used |= {"scaler"} if scaler.is_enabled() else set()
        return scaled

    def _scaler_unscale(self, original: Any, scaler: Any, optimizer: Optimizer) -> None:
        with self._suspended():
            original(scaler, optimizer)
        self._unscaled |= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # After an overflow the optimizer steps too, on pinned gradients. So its state keeps up with the other's.
        if scaler.is_enabled():
            state = scaler._per_optimizer_states[id(optimizer)]
            if not state["found_inf_per_device"]:
                scaler.unscale_(optimizer)
            self.overflowed |= any(found.item() for found in state["found_inf_per_device"].values())
        return optimizer.step(*args, **kwargs)

    def _scaler_update(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        with self._suspended():
            original(scaler, *args, **kwargs)
        self.scale = 1.0


@cache
def _traits(operation: Any) -> tuple[frozenset[int] | None, bool]:
    """Return the arguments that an operation writes to, or None if none may be replaced; and whether it may draw."""
    if not isinstance(operation, torch._ops.OpOverload) or operation.namespace != "aten" or operation.is_view:
        return None, False
    return written_arguments(operation), torch.Tag.nondeterministic_seeded in operation.tags
