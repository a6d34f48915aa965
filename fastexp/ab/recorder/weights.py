"""A script's parameters: finding and naming them, seeing what changed, and overwriting them."""

import re
import weakref
from collections.abc import Iterable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .messages import Message, Tensors

WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_checkpoint_wrapped_module|_forward_module)\.")
MAX_BUFFER = 1 << 16


class Weights:
    def __init__(self) -> None:
        self.parameters: Tensors = {}
        self.names: dict[int, str] = {}
        """By the parameter's id."""
        self._before: Tensors = {}
        self._models: dict[str, nn.Module] = {}
        self._buffers_before: Tensors = {}
        self._generator = torch.Generator().manual_seed(0)
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()

    def watch_new_modules(self) -> None:
        """A framework may call only a model's parts, compiled code hides all calls, and nobody calls an average."""

        def watch(original: Any) -> Any:
            @wraps(original)
            def made(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
                original(module, *args, **kwargs)
                if not torch.compiler.is_compiling():
                    self._modules[id(module)] = module

            return made

        for name in ("__init__", "__setstate__"):
            setattr(nn.Module, name, watch(getattr(nn.Module, name)))

    def of_all_modules(self) -> list[Tensor]:
        weights = (weight for module in list(self._modules.values()) for weight in module._parameters.values())
        return [weight for weight in weights if type(weight) is nn.Parameter and not weight.is_meta]

    def meet(self, parameters: Iterable[Tensor]) -> Tensors:
        """Take on those that are new, with all others of the outermost modules that hold them. Returns them."""
        if not (unknown := [p for p in parameters if id(p) not in self.names and not is_lazy(p)]):
            return {}
        models, met = self._outermost_modules(), {}
        for parameter in unknown:
            if id(parameter) in self.names:
                continue
            holders = (model for model in models if any(own is parameter for own in model.parameters()))
            model = max(holders, key=lambda holder: len(list(holder.parameters())), default=None)
            named = {f"parameter {len(self.names)}": parameter} if model is None else self._named(model)
            for name, weight in named.items():
                if id(weight) not in self.names and not is_lazy(weight):
                    name += "'" * (name in self.parameters)  # A layer has been replaced.
                    self.names[id(weight)] = name
                    met[name] = self.parameters[name] = weight
        self._before |= {name: weight.detach().clone() for name, weight in met.items()}
        self._buffers_before = {name: x.clone() for name, x in self._buffers().items()} | self._buffers_before
        return met

    def have_changed(self) -> bool:
        return any(_differ(weight, self._before[name]) for name, weight in self.parameters.items())

    def take_updates(self) -> Tensors:
        """Since the last call, of those that changed."""
        updates = {}
        for name, weight in self.parameters.items():
            if _differ(weight, self._before[name]):
                updates[name] = on_host(weight, widened=True) - on_host(self._before[name], widened=True)
                self._before[name] = weight.detach().clone()
        return updates

    def take_buffers(self) -> tuple[Tensors, list[str]]:
        """The small ones, and the names of those that have changed since the last call."""
        now, before = {name: x.detach().clone() for name, x in self._buffers().items()}, self._buffers_before
        self._buffers_before = now
        changed = [name for name, x in now.items() if name in before and _differ(x, before[name])]
        return {name: on_host(x) for name, x in now.items()}, changed

    def overwrite(self, answer: Message) -> None:
        for name, value in answer.get("tensors", {}).items():
            # Through .data, since autograd may hold the weight already.
            self.parameters[name].data.copy_(self._shaken(value, answer))
            self._before[name] = self.parameters[name].detach().clone()

    def overwrite_gradients(self, answer: Message, scale: float) -> None:
        for name, value in answer.get("tensors", {}).items():
            gradient, value = self.parameters[name].grad, self._shaken(value, answer) * scale
            if gradient is not None and gradient.is_sparse:
                self.parameters[name].grad = value.to(gradient.device, gradient.dtype).sparse_mask(gradient.coalesce())
            elif gradient is not None:
                gradient.data.copy_(value)

    def _shaken(self, value: Tensor, answer: Message) -> Tensor:
        if not answer.get("shake") or not (value.is_floating_point() or value.is_complex()):
            return value
        signs = torch.randint(2, value.shape, generator=self._generator, dtype=torch.int8, device="cpu") * 2 - 1
        return value + value * signs * answer["shake"]

    def _outermost_modules(self) -> list[nn.Module]:
        modules = list(self._modules.values())
        inner = {id(child) for module in modules for child in module._modules.values()}
        return [module for module in modules if id(module) not in inner]

    def _named(self, model: nn.Module) -> Tensors:
        prefix = next((known for known, other in self._models.items() if other is model), None)
        if prefix is None:
            prefix = f"model{len(self._models) + 1}." if self._models else ""
            self._models[prefix] = model
        return {prefix + WRAPPERS.sub("", name): weight for name, weight in model.named_parameters()}

    def _buffers(self) -> Tensors:
        return {
            prefix + WRAPPERS.sub("", name): buffer
            for prefix, model in self._models.items()
            for name, buffer in model.named_buffers()
            if type(buffer) is Tensor and buffer.is_floating_point() and buffer.numel() <= MAX_BUFFER
        }


def on_host(tensor: Tensor, *, widened: bool = False) -> Tensor:
    """A dense copy."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if widened else tensor.dtype
    return tensor.detach().to_dense().to("cpu", dtype, copy=True)


def _differ(now: Tensor, before: Tensor) -> bool:
    return not torch.equal(now.detach(), before.to(now.device, now.dtype))
