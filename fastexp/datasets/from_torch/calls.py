"""How a batch reaches a user's model: which part is the target, and which arguments the rest becomes."""

import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastexp.support.errors import InputError, listing

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
SHOWN_VALUES = 6


class Caller:
    """`target_key` is the entry of a dict that holds the target. None is the first of the usual names."""

    def __init__(self, model: nn.Module, target_key: str | None) -> None:
        self._model, self._target_keys = model, (target_key,) if target_key else TARGET_KEYS
        signature = inspect.signature(getattr(model, "_orig_mod", model).forward) if _has_signature(model) else None
        parameters = [*signature.parameters.values()] if signature else []
        named = [p for p in parameters if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is Parameter.empty]
        self._takes_any = signature is None or any(p.kind is Parameter.VAR_KEYWORD for p in parameters)

    def split(self, data: Any) -> tuple[Any, Any]:
        """The inputs and the target, which is None if there is none."""
        if isinstance(data, Mapping):
            key = next((key for key in self._target_keys if key in data), None)
            return {name: value for name, value in data.items() if name != key}, data.get(key)
        if isinstance(data, tuple | list):
            return (data[0], data[1]) if len(data) == 2 else (data[0] if len(data) == 1 else data, None)
        return data, None

    def without_target(self, inputs: Any) -> Any:
        args, kwargs = self._arguments(inputs)
        return self._model(*args, **kwargs)

    def with_target(self, data: Any) -> Any:
        """For a model that computes its own loss."""
        if isinstance(data, Mapping):
            return self.without_target(data)
        inputs, target = data
        args, kwargs = self._arguments(inputs, n_more=1)
        if name := next((name for name in self._target_keys if name in self._names), None):
            return self._model(*args, **kwargs, **{name: target})
        if kwargs or len(self._names) <= len(args):
            raise InputError(
                "No loss is set, and the model's forward has no argument for the target with which to compute its own. "
                "Set one, as in `loss: {_target_: torch.nn.CrossEntropyLoss}`."
            )
        return self._model(*args, target)

    def _arguments(self, inputs: Any, n_more: int = 0) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        n_required = len(self._required) - n_more
        if isinstance(inputs, tuple | list) and (n_required > 1 or len(self._names) >= len(inputs) + n_more):
            return tuple(inputs), {}
        if not isinstance(inputs, Mapping):
            return (inputs,), {}
        unknown = [] if self._takes_any else [key for key in inputs if key not in self._names]
        lacking = [name for name in self._required[:n_required] if name not in inputs]
        if not unknown and not lacking:
            return (), inputs
        if n_required == 1 and lacking:
            return (*inputs.values(),) if len(inputs) == 1 else (inputs,), {}
        problem = f"takes no {listing(unknown)}" if unknown else f"also needs {listing(lacking)}"
        raise InputError(
            f"The batch has {describe(inputs)}, but the model's forward {problem}. "
            f"Its arguments are {listing(self._names, 20)}. If one entry is the target, name it in task.target."
        )


def _has_signature(model: nn.Module) -> bool:
    return not hasattr(model, "_c")  # TorchScript's have none.


def predictions_in(output: Any) -> Any:
    """A model's output without the loss and the other things that may come with it."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if logits is not None:
        return logits
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        return next((part for part in parts if isinstance(part, Tensor) and part.ndim), output)
    return output


def describe(value: Any, *, values: bool = True) -> str:
    """An item or a batch on one line, such as "(float32 tensor [1, 8, 8], 3)". Without `values`, only its layout."""
    if isinstance(value, Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, Tensor) else "array"
        return f"{str(value.dtype).removeprefix('torch.')} {kind} {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"{{{listing([f'{key!r}: {describe(part, values=values)}' for key, part in value.items()])}}}"
    if isinstance(value, tuple | list):
        parts = listing([describe(part, values=values) for part in value], SHOWN_VALUES)
        return f"({parts})" if isinstance(value, tuple) else f"[{parts}]"
    if values and (value is None or isinstance(value, str | int | float | np.generic)):
        return f"{value!r:.60}"
    return f"an object of type {type(value).__name__}"
