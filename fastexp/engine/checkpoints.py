"""Files of tensors that load with `weights_only=True`, and appear whole or not at all."""

import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastexp.parity.values import as_bytes
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format

FORMAT = 1
ARRAY_KEY = "numpy.ndarray"


def save(path: Path, content: Mapping[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.save({"format": FORMAT, **_pack(content)}, file)
    except (OSError, RuntimeError) as error:  # As it cleans up, torch replaces the system's error with one of its own.
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise
        raise InputError(f"{path} could not be saved: {cause.strerror}. Any earlier one is still whole.") from error


def load(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or was not written by fastexp.") from error
    check_format(path, content.get("format") if isinstance(content, dict) else None, FORMAT)
    return {key: _unpack(value) for key, value in content.items()}


def weights_sha256(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(as_bytes(tensor))
    return digest.hexdigest()


def _pack(value: Any) -> Any:
    """`weights_only` admits tensors and plain containers, but no NumPy array and no named tuple."""
    if isinstance(value, np.ndarray):
        return {ARRAY_KEY: torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping) and not hasattr(value, "_metadata"):  # A state_dict must keep that attribute.
        return {key: _pack(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_pack, value))
    return value


def _unpack(value: Any) -> Any:
    if type(value) is dict:
        array: Tensor | None = value.get(ARRAY_KEY)
        return {key: _unpack(item) for key, item in value.items()} if array is None else array.numpy()
    return type(value)(map(_unpack, value)) if isinstance(value, tuple | list) else value
