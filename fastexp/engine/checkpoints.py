"""Files of tensors that load with `weights_only=True`, and appear whole or not at all."""

import copy
import hashlib
import io
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from fastexp.parity.values import as_bytes
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format
from fastexp.support.trees import map_leaves

FORMAT = 1
ARRAY_KEY = "numpy.ndarray"
DOS_FOLDER = 0x10


class Damaged(InputError):
    """A checkpoint's bytes are not those that were saved."""


def save(path: Path, content: Mapping[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.serialization.set_crc32_options(True)  # `load` checks them.
            torch.save({"format": FORMAT, **_pack(content)}, file)
    except (OSError, RuntimeError) as error:  # As it cleans up, torch replaces the system's error with one of its own.
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise
        raise InputError(f"{path} could not be saved: {cause.strerror}. Any earlier one is still whole.") from error


def load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            _check_whole(file)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A flipped bit can make zipfile or pickle raise almost anything.
            raise Damaged(f"{path} is damaged, or was not written by fastexp.") from error
    check_format(path, content.get("format") if isinstance(content, dict) else None, FORMAT)
    return upgrade({key: _unpack(value) for key, value in content.items()})


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """Add to a checkpoint to resume from what the first writers of format 1 left out."""
    if "recorder" in saved:
        saved = {"fingerprint": None, "validates": False, "schedule": {}, "by_rank": [{}], **saved}
        saved["recorder"] = {"n_stale": 0, "has_varied": True, "digests": {}, **saved["recorder"]}
        for pair in saved["checks"]["pairs"].values() if saved["checks"] else ():
            pair.setdefault("evaluation_checks", 0)
            pair.setdefault("resolution", None)
    return saved


def steps_of_whole(files: Iterable[Path]) -> dict[Path, int]:
    steps = {}
    for file in sorted(files):
        with suppress(InputError):
            steps[file] = load(file)["step"]
    return steps


def _check_whole(file: BinaryIO) -> None:
    # torch reads no CRC, and leaves a tensor unfilled if its record passes for a folder.
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() or any(record.external_attr & DOS_FOLDER for record in archive.infolist()):
            raise zipfile.BadZipFile
    file.seek(0)


def weights_to_use(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights that validation would use. Only a checkpoint to resume from holds their average apart."""
    weights = copy.copy(saved["weights"])  # With its `_metadata`.
    weights.update(saved.get("average") or {})
    return weights  # type: ignore[no-any-return]


def mean_of(saved: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """Return the first checkpoint, with the mean of all their floating-point weights."""
    first = next(saved)
    weights: dict[str, Tensor] = first["weights"]
    for count, checkpoint in enumerate(saved, 2):
        for name, other in checkpoint["weights"].items():
            if other.is_floating_point():
                weights[name] = torch.lerp(weights[name], other.to(weights[name].device), 1 / count)
    return first


def check_loadable(what: str, content: Mapping[Any, Any]) -> None:
    """Stop at the start for what would make every checkpoint unreadable. `what` names the content."""
    for name, value in content.items():
        if type(value) is Tensor:
            continue
        try:
            light = map_leaves(Tensor, lambda x: None if type(x) in (Tensor, nn.Parameter) else x, _pack(value))
            torch.save(light, stream := io.BytesIO())
            torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise InputError(
                f"Checkpoints cannot hold {what}[{name!r}], a {type(value).__name__}, so they would not load again. "
                "Use numbers, strings, NumPy arrays and tensors, in any lists, tuples and dicts."
            ) from error


def weights_sha256(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(as_bytes(tensor))
    return digest.hexdigest()


def _pack(value: Any) -> Any:
    # `weights_only` admits tensors and plain containers, but no NumPy array and no named tuple.
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":  # torch has no such dtype.
        return {ARRAY_KEY: _pack(value.ravel().tolist()), "dtype": value.dtype.str, "shape": value.shape}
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
    if isinstance(value, tuple | list):
        return type(value)(map(_unpack, value))
    if type(value) is not dict:
        return value
    if ARRAY_KEY not in value:
        return {key: _unpack(item) for key, item in value.items()}
    if "dtype" in value:
        return np.fromiter(_unpack(value[ARRAY_KEY]), value["dtype"]).reshape(value["shape"])
    return value[ARRAY_KEY].numpy()
