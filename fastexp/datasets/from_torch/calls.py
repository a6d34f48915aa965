"""How a batch, or a file of `predict`, reaches a user's model, and how its outputs are saved."""

import inspect
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastexp.support.errors import InputError, listing
from fastexp.support.files import atomic_write
from fastexp.support.urls import for_library, is_url

# How a batch reaches a user's model: which part is the target, and which arguments the rest becomes.

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
SHOWN_VALUES = 6


class Caller:
    """`target_key` is a dict's entry or an object's attribute. None is the first of the usual names."""

    def __init__(self, model: nn.Module, target_key: str | None) -> None:
        self._model, self._target_keys = model, (target_key,) if target_key else TARGET_KEYS
        signature = inspect.signature(getattr(model, "_orig_mod", model).forward) if _has_signature(model) else None
        parameters = [*signature.parameters.values()] if signature else []
        named = [p for p in parameters if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is Parameter.empty]
        self._takes_any = signature is None or any(p.kind is Parameter.VAR_KEYWORD for p in parameters)

    def split(self, data: Any) -> tuple[Any, Any]:
        """Return the inputs and the target, which is None if there is none."""
        if isinstance(data, PackedSequence):
            return data, None
        if isinstance(data, Mapping):
            key = next((key for key in self._target_keys if key in data), None)
            return {name: value for name, value in data.items() if name != key}, data.get(key)
        if isinstance(data, tuple | list):
            return (data[0], data[1]) if len(data) == 2 else (data[0] if len(data) == 1 else data, None)
        return data, next((getattr(data, key) for key in self._target_keys if hasattr(data, key)), None)

    def without_target(self, inputs: Any) -> Any:
        args, kwargs = self._arguments(inputs)
        return self._model(*args, **kwargs)

    def with_target(self, data: Any) -> Any:
        """Add the target to the inputs, for a model that computes its own loss."""
        if not isinstance(data, tuple | list):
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
        if isinstance(inputs, PackedSequence):  # It is a tuple too.
            return (inputs,), {}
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
    """Return a model's output without the loss and the other things that may come with it."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if logits is not None:
        return logits
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        return next((part for part in parts if isinstance(part, Tensor) and part.ndim), output)
    return output


def describe(value: Any, *, values: bool = True) -> str:
    """Return an item or a batch on one line, such as "(float32 tensor [1, 8, 8], 3)"."""
    # Without `values`, only its layout.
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


# The files of `predict`: arrays of inputs, and the model's outputs.

INPUTS, OUTPUTS = (".npy", ".npz", ".pt"), (".npy", ".csv", ".pt")


class ArrayRows:
    """The rows of one array, or of several by name. Floats become float32."""

    def __init__(self, arrays: Any, n_rows: int) -> None:
        self._arrays, self._n_rows = arrays, n_rows

    def __len__(self) -> int:
        return self._n_rows

    def __getitem__(self, index: int) -> Any:
        if isinstance(self._arrays, Mapping):
            return {name: _row(array, index) for name, array in self._arrays.items()}
        return _row(self._arrays, index)


def _row(array: Any, index: int) -> Tensor:
    row = array[index] if isinstance(array, Tensor) else torch.from_numpy(np.array(array[index]))
    return row.float() if row.dtype == torch.float64 else row


def read_inputs(path: Path) -> ArrayRows:
    if path.suffix not in INPUTS:
        raise InputError(f"{path} must be a .npy, .npz or .pt file of inputs, or a .yaml file that names a Dataset.")
    try:
        with for_library(path) as source:
            if path.suffix == ".pt":
                content = torch.load(source, map_location="cpu", weights_only=True)
            else:
                content = np.load(source, mmap_mode=None if is_url(path) else "r")
                content = dict(content) if isinstance(content, Mapping) else content
    except InputError:
        raise
    except (ValueError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, or holds more than arrays of numbers.") from error
    arrays = [*content.values()] if isinstance(content, Mapping) else [content]
    lengths = {len(array) if isinstance(array, Tensor | np.ndarray) and array.ndim else None for array in arrays}
    if len(lengths) != 1 or (n_rows := lengths.pop()) is None:
        raise InputError(f"{path} must hold one array, or several of equal length by name, not {describe(content)}.")
    return ArrayRows(content, n_rows)


def check_output(path: Path) -> None:
    if path.suffix not in OUTPUTS:
        raise InputError(f"--output must end in {', '.join(OUTPUTS)}; not {path.name}.")


def write_outputs(path: Path, batches: Sequence[Any]) -> None:
    # One row for each item. Outputs that do not stack are saved as they are, batch by batch, if the file is a .pt.
    stacks = all(
        isinstance(batch, Tensor) and batch.ndim and batch.shape[1:] == batches[0].shape[1:] for batch in batches
    )
    if not stacks and path.suffix != ".pt":
        raise InputError(
            f"The outputs are like {describe(batches[0])}, and do not stack. Use an --output that ends in .pt."
        )
    with atomic_write(path) as file:
        if path.suffix == ".pt":
            torch.save(torch.cat([*batches]) if stacks else batches, file)
        elif path.suffix == ".npy":
            np.save(file, torch.cat([*batches]).numpy())
        else:
            for batch in batches:
                np.savetxt(file, batch.reshape(len(batch), -1).numpy(), "%s", ",")
