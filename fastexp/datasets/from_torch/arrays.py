"""The files of `predict`: arrays of inputs, and the model's outputs."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.datasets.from_torch.calls import describe
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write

INPUTS, OUTPUTS = (".npy", ".npz", ".pt"), (".npy", ".csv", ".pt")


class Rows:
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


def read_inputs(path: Path) -> Rows:
    if path.suffix not in INPUTS:
        raise InputError(f"{path} must be a .npy, .npz or .pt file of inputs, or a .yaml file that names a Dataset.")
    try:
        if path.suffix == ".pt":
            content = torch.load(path, map_location="cpu", weights_only=True)
        else:
            content = np.load(path, mmap_mode="r")
            content = dict(content) if isinstance(content, Mapping) else content
    except (ValueError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, or holds more than arrays of numbers.") from error
    arrays = [*content.values()] if isinstance(content, Mapping) else [content]
    lengths = {len(array) if isinstance(array, Tensor | np.ndarray) and array.ndim else None for array in arrays}
    if len(lengths) != 1 or (n_rows := lengths.pop()) is None:
        raise InputError(f"{path} must hold one array, or several of equal length by name, not {describe(content)}.")
    return Rows(content, n_rows)


def check_output(path: Path) -> None:
    if path.suffix not in OUTPUTS:
        raise InputError(f"--output must end in {', '.join(OUTPUTS)}; not {path.name}.")


def write_outputs(path: Path, batches: Sequence[Any]) -> None:
    """One row for each item. Outputs that do not stack are saved as they are, batch by batch, if the file is a .pt."""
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
